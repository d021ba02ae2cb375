# Every stage on 300 real questions with the smallest model: a check of the whole path, not a study.
# REFLECTUNE_DATA is a folder that holds nq_open/NQ-open.dev.jsonl.
run_dir: runs/nq-cpu

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.dev.jsonl", name: nq}
  limit: 300
  dev_share: 0.12
  test_share: 0.16

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 8

sample:
  teacher: 16
  conditioning: 8
  held_out: 8
  max_new_tokens: 20

summarize:
  max_answers: 3
  max_new_tokens: 64
  baselines: [few_shot, repeated_greedy]

sft:
  learning_rate: 1e-3
  num_train_epochs: 2
  per_device_train_batch_size: 8
  save_steps: 20

pairs:
  per_question: 1

dpo:
  learning_rate: 2e-5
  num_train_epochs: 1
  per_device_train_batch_size: 8
  save_steps: 15

sweep:
  finalists: 2
  confidences: [eagle, self_consistency, likelihood, stated]
