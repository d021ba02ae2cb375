# Every stage on 220 real questions with the smallest model: a check of the whole path, not a study.
# REFLECTUNE_DATA is a folder that holds nq_open/NQ-open.dev.jsonl.
run_dir: runs/nq-cpu

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.dev.jsonl", name: nq}
  limit: 220
  dev_share: 0.11
  test_share: 0.16

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  max_clozes: 6

sample:
  teacher: 10
  conditioning: 8
  held_out: 8
  max_new_tokens: 14

summarize:
  max_answers: 3
  max_new_tokens: 56
  baselines: [few_shot, repeated_greedy]

sft:
  save_steps: 0.5

pairs:
  attempts: 3

dpo:
  learning_rate: 5e-5
  num_train_epochs: 1
  per_device_train_batch_size: 8
  save_steps: 0.5

sweep:
  finalists: 1
  confidences: [eagle, adapter_eagle, self_consistency, likelihood, stated]
