# One SFT seed on a larger model, scored on the same questions without a judge.
extends: ../study-exact.yaml
run_dir: runs/study-exact-1.7b

policy:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

sft:
  seeds: [0]

sweep:
  splits: [dev, test]
