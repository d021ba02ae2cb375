# Every stage in a few minutes on two cores. The shipped questions are easy enough for a 135M model to know some of them.
run_dir: runs/quickstart

questions:
  source: demo
  limit: 700  # for your own file: the shipped set has 600 questions
  dev_share: 0.08
  test_share: 0.15

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 3

sample:
  teacher: 8
  conditioning: 6
  held_out: 3
  floor: 0.05
  max_new_tokens: 10

summarize:
  max_answers: 2
  min_share: 0.1
  max_new_tokens: 36
  baselines: []
  batch_size: 128

lora:
  layers: 0.5

sft:
  loss: share
  learning_rate: 1e-3
  num_train_epochs: 2
  per_device_train_batch_size: 8
  save_steps: 0.5

pairs:
  limit: 20
  attempts: 1
  per_question: 1
  margin: 0.001

dpo:
  learning_rate: 2e-5
  loss_type: [sigmoid, sft]
  per_device_train_batch_size: 4
  save_steps: 0.5

sweep:
  snapshots: false
  judge_limit: 12
  confidences: [likelihood, stated]
