# The shuffled control: the study's SFT, with each question's shares replaced by those of another from its set.
extends: ../study-cpu.yaml
variant: shuffled
stages: [sample, summarize, sft]

summarize:
  shuffle_shares: true
