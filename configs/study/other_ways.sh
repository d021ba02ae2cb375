#!/usr/bin/env bash
# Other ways to learn from the judge, on the demo's model and questions. All start from a short SFT, which leaves room.
#
#     configs/study/other_ways.sh [RUN_FOLDER]
set -euo pipefail
short=(
  reflectune run --run_dir "${1:-runs/quickstart}" --sft.max_steps 16
  --pairs.limit 290 --pairs.attempts 5 --pairs.per_question 10 --pairs.margin 0.001
  --dpo.learning_rate 5e-5 --dpo.per_device_train_batch_size 16
)

"${short[@]}" --variant short --stages "[sample, summarize, sft, pairs, dpo]"
"${short[@]}" --variant round-2 --stages "[pairs, dpo]" --dpo.start short/dpo --pairs.limit 100
# A weight of 0 or 1 by the margin: each question's two pairs that the judge finds furthest apart.
"${short[@]}" --variant widest --stages "[pairs, dpo]" --dpo.start short/sft --pairs.per_question 2
"${short[@]}" --variant short --stages "[grpo]" --grpo.max_steps 30 --grpo.learning_rate 5e-5
"${short[@]}" --variant short --stages "[sweep]" --sweep.chosen short/sft --sweep.splits "[test]" --sweep.judge_limit 200 \
  --sweep.columns "[shares, selfreflect]" --sweep.checkpoints "[short/sft, short/dpo, round-2/dpo, widest/dpo, short/grpo]"
