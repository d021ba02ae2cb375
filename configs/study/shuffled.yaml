# The shuffled control: the study's SFT, with each question's shares replaced by those of another from its set.
# Run it after the study, whose adapter it is compared with.
extends: ../study-cpu.yaml
variant: shuffled
stages: [sample, summarize, sft, sweep, report]

summarize:
  shuffle_shares: true

sweep:
  checkpoints: [main/sft, shuffled/sft]
