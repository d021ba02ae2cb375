# Every confidence of an untrained model on TriviaQA and NQ-open, with what abstaining at a risk of 20% leaves.
# REFLECTUNE_DATA is a folder that holds the files below.
run_dir: runs/calibration-cpu
stages: [sample, sweep, report]

questions:
  sets:  # about as many for development, where the pick takes half and its threshold the other half
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa, use: eval, limit: 820}
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.dev.jsonl", name: nq_open, use: eval, limit: 820}
  dev_share: 0.24
  test_share: 0.26

policy:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

sample:
  teacher: 8  # for self_consistency and semantic_entropy
  conditioning: 0
  held_out: 0
  max_new_tokens: 16
  batch_size: 64

summarize:  # for `stated`: an untrained model needs example turns to state shares
  examples: true
  max_new_tokens: 48
  batch_size: 96

confidence:
  eagle:
    layers: [-1]  # chosen on development questions

sweep:
  columns: [accuracy, confidence]
  confidences:
    [eagle, p_true, likelihood, sequence_probability, csl, probe, self_consistency, semantic_entropy, answer_entropy, stated]
  batch_size: 128
