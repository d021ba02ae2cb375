# Every stage in a few minutes on a laptop. A run this small shows the mechanics and proves nothing.
run_dir: runs/quickstart

questions:
  dev_share: 0.15
  test_share: 0.15

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 8

sample:
  teacher: 10
  conditioning: 8
  held_out: 4
  max_new_tokens: 20

summarize:
  max_answers: 3
  max_new_tokens: 48
  baselines: [few_shot, repeated_greedy]

sft:
  learning_rate: 1e-3
  num_train_epochs: 3
  per_device_train_batch_size: 8

pairs:
  limit: 40
  per_question: 1

dpo:
  learning_rate: 5e-5
  num_train_epochs: 1
  per_device_train_batch_size: 8

sweep:
  snapshots: false
  confidences: [eagle, stated]
