# The SelfReflect paper's method, on fewer questions: the policy summarizes its samples in prose, and pairs are ranked
# as written.
extends: ../study-cpu.yaml
variant: paper
stages: [sample, summarize, sft, pairs, dpo]

questions:
  limit: 40

summarize:
  style: prose
  teacher: sample_and_summarize

pairs:
  limit: 40

sweep:
  splits: [dev]  # all.yaml scores this arm with the others, so spare the summarizer the test questions
