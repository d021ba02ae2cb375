# The study of whole sentences in docs/measurements.md. REFLECTUNE_DATA names the data's folder.
#
# The claims, fixed before any test question is scored, with 95% intervals:
#   1. The adapter's one pass is worth at least 4 samples.
#   2. Its skill is above the length control's.
run_dir: runs/sentences
stages: [sample, summarize, sft, sweep, report]

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/webquestions/trainmodel.json", name: webquestions, format: long, limit: 240}
    - {source: "${REFLECTUNE_DATA}/entityquestions/dev/P[1-4]*.json", name: entities, format: long, skip: 3000, limit: 500}
  dev_share: 0
  test_share: 0.43

policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

sample:
  instruction: Answer in one full sentence.
  examples:
    - ["Who wrote Hamlet?", "Hamlet was written by William Shakespeare."]
    - ["where do kangaroos live?", "Kangaroos live in Australia."]
    - ["What is paper made from?", "Paper is made from wood pulp."]
  max_new_tokens: 40
  temperature: 0.7
  teacher: 5
  conditioning: 0
  held_out: 7
  batch_size: 48

summarize:
  reader: rule  # the model's reading would double the study's cost
  alternatives: 1
  max_new_tokens: 1  # of the untrained model's own summary, which is not studied
  baselines: []
  batch_size: 128

sft:
  num_train_epochs: 1
  per_device_train_batch_size: 18
  save_steps: 10

sweep:
  splits: [test]
  snapshots: false
  columns: [shares, accuracy, confidence]
  confidences: [eagle, likelihood, self_consistency, stated]
  batch_size: 128
