#!/usr/bin/env bash
# Every arm of the study, then the test sweep. Stop it at any time: it resumes. REFLECTUNE_DATA names the data's folder.
#
#     configs/study/run.sh [RUN_FOLDER]
set -euo pipefail
here=$(dirname "$0")
folder=${1:-runs/study}
study=(reflectune run --config "$here/../study.yaml" --run_dir "$folder")

"${study[@]}" --stages "[sample, summarize, sft, pairs, dpo]"
# The control takes under a third of the steps. So causes.py also gives the most that any shuffled control could reach.
"${study[@]}" --stages "[summarize, sft]" --variant shuffled --summarize.shuffle_shares true --sft.seeds "[0]" --sft.max_steps 60
"${study[@]}" --stages "[sweep, report]" --sweep.copies "{headline.json: docs/results/study.json}"
python "$here/causes.py" "$folder"
python "$here/pair_noise.py" "$folder"
