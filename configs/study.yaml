# The study in docs/measurements.md. study/run.sh runs it, with its shuffled control.
#
# The claims, fixed before any test question is scored. Each must hold for both seeds, with paired 95% intervals.
#   1. Skill is at least 55%, and above the length and the shuffled control's.
#   2. Every summary opens with the base model's answer, and none is unreadable.
#   3. The runner-up, where it has 5%, is named in at least 50% of summaries. The rate of the first two alternatives
#      alone, which is what the default recipe names, is given beside it.
#   4. The layout-neutral SelfReflect gain is above greedy's and `borrowed`'s, and at least half of the teacher's.
#   5. After DPO from the first seed, that gain is higher, and skill is no lower.
#   6. The AUROC of EAGLE with the adapter on is above that of the base model's EAGLE, and not below the likelihood's.
run_dir: runs/study

questions:
  # `skip` leaves out the questions that gave the figures of earlier studies.
  sets:
    - {source: "${REFLECTUNE_DATA}/webquestions/trainmodel.json", name: webquestions, skip: 700}
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.dev.subset.txt", name: triviaqa, skip: 700}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[1-4]*.json", name: entities, skip: 3500}  # 20 relations
    # Never trained or tuned on:
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.efficientqa.test.1.1.subset.jsonl", name: nq, use: test, skip: 105, limit: 110}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[5-8]*.json", name: new-relations, use: test, skip: 305, limit: 110}
  limit: 1250
  dev_share: 0.055
  test_share: 0.11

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
  alternatives: 3
  max_answers: 4
  max_new_tokens: 24  # of the untrained model's own summary
  baselines: []
  batch_size: 128

sft:
  seeds: [0, 1]
  learning_rate: 1e-3
  num_train_epochs: 1
  per_device_train_batch_size: 16

pairs:
  limit: 135
  attempts: 5
  per_question: 10
  margin: 0.001

dpo:
  learning_rate: 5e-5
  per_device_train_batch_size: 16

sweep:
  chosen: main/sft-seed0  # with its other seed
  splits: [test]
  finalists: 2
  snapshots: false
  as_written: false
  confidences: [eagle, adapter_eagle, likelihood, stated]
  judge_limit: 200
  batch_size: 128
