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

# Other ways to learn from the judge, compared on the development questions.
"${study[@]}" --stages "[pairs, dpo]" --variant short --dpo.start main/sft-seed0/step-50
"${study[@]}" --stages "[pairs, dpo]" --variant round-2 --dpo.start main/dpo --pairs.limit 40
"${study[@]}" --stages "[pairs, dpo]" --variant widest --pairs.per_question 3
"${study[@]}" --stages "[grpo]" --grpo.max_steps 12 --grpo.learning_rate 5e-5
ways="main/sft-seed0, main/dpo, main/sft-seed0/step-50, short/dpo, round-2/dpo, widest/dpo, main/grpo"
"${study[@]}" --stages "[sweep]" --sweep.splits "[dev]" --sweep.columns "[shares, selfreflect]" --sweep.checkpoints "[$ways]"

"${study[@]}" --stages "[sweep, report]" --sweep.checkpoints "[main/sft-seed0, main/sft-seed1, main/dpo, shuffled/sft-seed0]" \
  --sweep.copies "{headline.json: docs/results/study.json}"
python "$here/causes.py" "$folder"
python "$here/pair_noise.py" "$folder"
