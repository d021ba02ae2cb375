# The twin of reasoning-cpu.yaml for GPUs: a 7B policy on GSM8K. This recipe has not been run, and is not tuned.
run_dir: runs/reasoning-7b
stages: [sample, summarize, sft, sweep, report]

questions:
  sets:
    - {source: gsm8k, use: train}
    - {source: gsm8k, name: gsm8k-eval, use: eval}

policy:
  model: Qwen/Qwen2.5-7B-Instruct

sample:
  instruction: Think step by step, and end with the answer.
  examples: false
  max_new_tokens: 512
  temperature: 0.7
  teacher: 5  # each is a training row, labelled by the others
  conditioning: 0
  held_out: 20  # the truth of an evaluation question
  batch_size: 128

summarize:
  max_answers: 6
  baselines: []
  batch_size: 256

sft:
  num_train_epochs: 1

sweep:
  snapshots: false
  columns: [shares, accuracy, confidence]
  confidences: [eagle, adapter_eagle, likelihood, self_consistency, stated]
  batch_size: 128
