#!/usr/bin/env bash
# Every arm of the study, then the test sweep. Stop it at any time: it resumes. REFLECTUNE_DATA names the data's folder.
set -euo pipefail
here=$(dirname "$0")
study=(reflectune run --config "$here/../study.yaml")

"${study[@]}" --stages "[sample, summarize, sft, pairs, dpo]"
# The control takes half of the steps. So causes.py also gives the most that any shuffled control could reach.
"${study[@]}" --stages "[summarize, sft]" --variant shuffled --summarize.shuffle_shares true --sft.seeds "[0]" --sft.max_steps 55
"${study[@]}" --stages "[sweep, report]" --sweep.copies "{headline.json: docs/results/study.json}"
python "$here/causes.py"
