# SFT on fewer questions, for the plot of skill against their number. run.sh gives the limits.
extends: ../study-exact.yaml
stages: [sample, summarize, sft]

sft:
  seeds: [0]

sweep:
  columns: [accuracy]
