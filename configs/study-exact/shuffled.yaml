# The shuffled control: the same SFT, with the shares of another question of the same set.
extends: ../study-exact.yaml
variant: shuffled
stages: [sample, summarize, sft]

summarize:
  shuffle_shares: true

sft:
  seeds: [0]

sweep:
  columns: [accuracy]  # test.yaml sweeps this arm with the others
