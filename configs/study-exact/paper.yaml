# The SelfReflect paper's way: the policy summarizes its own samples in prose, and SFT trains on that.
extends: fewer.yaml
variant: paper

questions:
  limit: 40

summarize:
  style: prose
  teacher: sample_and_summarize

sft:
  loss: cross_entropy
  per_device_train_batch_size: 8

pairs:
  limit: 1  # no pairs, so no samples for the judge
