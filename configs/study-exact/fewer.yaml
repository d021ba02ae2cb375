# SFT on fewer questions, for the plot of skill against their number.
extends: ../study-exact.yaml
variant: fewer
stages: [sample, summarize, sft]

questions:
  sets:  # those that have no limit of their own
    - {source: "${REFLECTUNE_DATA}/webquestions/[tv][ea][sl]*.json", name: webquestions}
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[1-4]*.json", name: entities}
  limit: 400

summarize:
  baselines: []

sft:
  seeds: [0]

sweep:
  columns: [accuracy]
