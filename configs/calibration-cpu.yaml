# The EAGLE paper's table for an untrained model: every confidence method on TriviaQA, GSM8K and MMLU.
# REFLECTUNE_DATA is a folder that holds the files below. The presets triviaqa, gsm8k and mmlu name the Hub's copies.
run_dir: runs/calibration-cpu
stages: [sample, sweep, report]

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa, use: eval, limit: 560}
    - {source: "${REFLECTUNE_DATA}/gsm8k/test.jsonl", name: gsm8k, use: eval, limit: 160}
    - {source: "${REFLECTUNE_DATA}/mmlu/test", name: mmlu, use: eval, limit: 285}
  dev_share: 0.125
  test_share: 0.375

policy:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

sample:
  teacher: 8  # for self_consistency
  conditioning: 0
  held_out: 0
  max_new_tokens: 16
  batch_size: 64

summarize:  # for `stated`: an untrained model needs example turns to state shares
  examples: true
  max_new_tokens: 48
  batch_size: 96

sweep:
  columns: [accuracy, confidence]
  batch_size: 128
  copies: {calibration.json: docs/results/calibration.json}
