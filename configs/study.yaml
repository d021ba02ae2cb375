# The study in docs/measurements.md: its data and its SFT arm. study/run.sh runs every arm, and then the test sweep.
run_dir: runs/study
stages: [sample, summarize, sft]

questions:
  # `skip` leaves out the questions that gave the figures of earlier releases.
  sets:
    - {source: "${REFLECTUNE_DATA}/webquestions/[tv][ea][sl]*.json", name: webquestions, skip: 1500}  # test and val
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa, skip: 1500}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[1-4]*.json", name: entities, skip: 1500}  # 20 relations
    # Never trained or tuned on:
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.efficientqa.test.1.1.subset.jsonl", name: nq, use: test, limit: 105}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[5-8]*.json", name: new-relations, use: test, skip: 200, limit: 105}
  limit: 750
  dev_share: 0.05
  test_share: 0.18

policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 6

sample:
  temperature: 0.7
  conditioning: 12
  held_out: 4
  max_new_tokens: 12

summarize:
  max_answers: 3
  baselines: []
  batch_size: 128

sweep:
  snapshots: false
  judge_limit: 200
  batch_size: 128
