# A study of the `tally` teacher, whose targets are sampled. Its other arms are in study/.
#
#   REFLECTUNE_DATA=FOLDER reflectune run --config configs/study-cpu.yaml
#
# FOLDER holds the files below. The last two sets are never trained on.
run_dir: runs/study-cpu
stages: [sample, summarize, sft, sweep, report]

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/webquestions/trainmodel.json", name: webquestions}
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.dev.subset.txt", name: triviaqa}
    - {source: "${REFLECTUNE_DATA}/mmlu/test", name: mmlu}
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.dev.jsonl", name: nq, use: test, limit: 60}
    - {source: "${REFLECTUNE_DATA}/arc_easy/validation.arrow", name: arc, use: test, limit: 60}
  limit: 420
  dev_share: 0.04
  test_share: 0.15

policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  max_clozes: 8

sample:
  teacher: 16
  conditioning: 16
  held_out: 8
  max_new_tokens: 12
  batch_size: 64

summarize:
  max_answers: 4
  round_to: 10  # with finer shares, the adapter writes lists that add up to more than 100
  max_new_tokens: 64
  baselines: []
  batch_size: 128

sft:
  learning_rate: 1e-3
  num_train_epochs: 1
  per_device_train_batch_size: 8
  train_sampling_strategy: group_by_length
  warmup_steps: 5

# `pairs` and `dpo` serve the arms in study/.
pairs:
  limit: 64
  attempts: 1
  per_question: 1

dpo:
  learning_rate: 5e-5
  per_device_train_batch_size: 4

sweep:
  checkpoints: [main/sft]
  splits: [test]  # while you tune, pass --sweep.splits '[dev]'
  columns: [selfreflect, accuracy]
  batch_size: 64
