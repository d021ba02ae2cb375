#!/usr/bin/env bash
# Every arm of the study, then the test sweep. Stop it at any time: it resumes. REFLECTUNE_DATA names the data's folder.
set -euo pipefail
here=$(dirname "$0")
study=(reflectune run --config "$here/../study.yaml")

"${study[@]}" --stages "[sample, summarize, sft, pairs, dpo]"
"${study[@]}" --stages "[summarize, sft]" --variant shuffled --summarize.shuffle_shares true --sft.seeds "[0]"
"${study[@]}" --stages "[sweep, report]" --sweep.copies "{headline.json: docs/results/study.json}"
python "$here/causes.py"
