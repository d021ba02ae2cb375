# The SelfReflect paper's way: the policy summarizes its own samples in prose, and SFT trains on that.
extends: ../study-exact.yaml
variant: paper
stages: [sample, summarize, sft]

questions:
  limit: 1000

summarize:
  style: prose
  teacher: sample_and_summarize

sft:
  loss: cross_entropy
  seeds: [0]

pairs:
  limit: 1  # no pairs, so no samples for the judge

sweep:
  columns: [accuracy]
