# The study in docs/study.md: its data and its SFT arm.
# This file sweeps the development questions alone; study-exact/run.sh runs every arm, and then reads the test questions.
#
#   REFLECTUNE_DATA=FOLDER reflectune run --config configs/study-exact.yaml
#
# No file that gives development or test questions here gave any to study-cpu.yaml.
run_dir: runs/study-exact
stages: [sample, summarize, sft, sweep, report]

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/webquestions/[tv][ea][sl]*.json", name: webquestions}  # test.json and val.json
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[1-4]*.json", name: entities}  # 20 relations
    - {source: "${REFLECTUNE_DATA}/webquestions/trainmodel.json", name: webquestions-train, use: train, limit: 700}
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.dev.subset.txt", name: triviaqa-train, use: train, limit: 700}
    # Never trained or tuned on:
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.efficientqa.dev.1.1.jsonl", name: nq, use: test, limit: 175}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[5-8]*.json", name: new-relations, use: test, limit: 175}
  limit: 1450
  dev_share: 0.1
  test_share: 0.06

policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 8

sample:
  teacher: 16
  conditioning: 32
  held_out: 8
  max_new_tokens: 16
  batch_size: 64

summarize:
  max_answers: 3
  min_share: 0.1
  baselines: [probe]
  batch_size: 512

lora:
  layers: 0.5

sft:
  loss: share
  learning_rate: 1e-3
  num_train_epochs: 1
  per_device_train_batch_size: 16
  gradient_checkpointing: false
  warmup_steps: 10
  save_steps: 0.5
  logging_steps: 10
  seeds: [0, 1, 2]

plugins:
  share: {anchor: 10}

pairs:
  limit: 30

dpo:
  learning_rate: 1e-5
  loss_type: [sigmoid, sft]
  per_device_train_batch_size: 8
  gradient_checkpointing: false
  save_steps: 0.5
  seeds: [0]

sweep:
  snapshots: false
  splits: [dev]
  columns: [shares, accuracy]
  batch_size: 64
