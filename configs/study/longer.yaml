# The study with four times the questions, DPO on 1,000 of them, and a larger policy and judge.
# It is meant for one GPU, and has not been run.
extends: ../study-cpu.yaml
run_dir: runs/study-longer
stages: [sample, summarize, sft, pairs, dpo, sweep, report]

questions:
  limit: 1800

policy:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

sft:
  learning_rate: 5e-4
  num_train_epochs: 2

pairs:
  limit: 1000
  attempts: 4

sweep:
  checkpoints: [main/sft, main/dpo]
  splits: [dev, test]
  copies: {headline.json: runs/study-longer/headline.json}
