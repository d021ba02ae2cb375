# One sweep over every arm, on the test questions.
#
# The claims, fixed before any test question is scored. Each is about the mean of SFT's seeds, with 95% intervals.
#   1. Share Spearman within sets is at least 0.80, and at least 0.70 on `nq` and on `new-relations`.
#   2. Skill is at least 50%, and above the length and the shuffled control's beyond the paired intervals.
#   3. The layout-neutral SelfReflect score is better than the shuffled control's beyond the paired interval.
#   4. After DPO, skill is no lower and the SelfReflect gain is higher than after SFT.
#   5. The accuracy of the summary's first answer is within 1 point of the greedy answer's.
extends: ../study-exact.yaml
stages: [sweep, report]

sweep:
  splits: [test]
  chosen: main/sft-seed0  # with its other seeds
  finalists: 3
  columns: [shares, selfreflect, accuracy]
  judge_limit: 32  # a random draw of the test questions
  copies: {headline.json: docs/results/study.json}
