# SFT on fewer questions, for the plot of skill against their number. run.sh gives the limits.
extends: ../study-exact.yaml
stages: [sample, summarize, sft]

questions:
  sets:  # those that have no limit of their own
    - {source: "${REFLECTUNE_DATA}/webquestions/[tv][ea][sl]*.json", name: webquestions}
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[1-4]*.json", name: entities}

summarize:
  baselines: []

sft:
  seeds: [0]

sweep:
  columns: [accuracy]
