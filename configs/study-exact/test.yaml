# One sweep over every arm. The best is chosen on the development questions, and reported on the test questions.
extends: ../study-exact.yaml
stages: [sweep, report]

sweep:
  splits: [dev, test]
  columns: [shares, selfreflect, accuracy]
  judge_limit: 1000  # every test question, and no development question
  copies: {headline.json: docs/results/study.json}
