# Score the study's arms side by side. Run it after the study and the shuffled, dpo and paper recipes.
extends: ../study-cpu.yaml
stages: [sweep]

sweep:
  checkpoints: [main/sft, main/dpo, shuffled/sft, paper/dpo]
  copies: {headline.json: runs/study-cpu/all-arms.json}
