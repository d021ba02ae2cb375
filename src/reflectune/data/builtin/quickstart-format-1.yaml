# The quickstart as it stays for a run folder of format 1.
run_dir: runs/quickstart

questions:
  limit: 72
  dev_share: 0.22
  test_share: 0.13

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 4

sample:
  teacher: 8
  conditioning: 6
  held_out: 3
  max_new_tokens: 12

summarize:
  max_answers: 2
  round_to: 5
  max_new_tokens: 36
  baselines: [repeated_greedy]

sft:
  learning_rate: 1e-3
  num_train_epochs: 2
  per_device_train_batch_size: 4

pairs:
  limit: 20
  attempts: 1
  per_question: 1

dpo:
  learning_rate: 5e-5
  num_train_epochs: 1
  per_device_train_batch_size: 4

sweep:
  snapshots: false
  confidences: [eagle, stated]
