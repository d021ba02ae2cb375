# The measurement in docs/confidence.md: calibration-cpu.yaml on more questions.
extends: calibration-cpu.yaml
run_dir: runs/calibration

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa, use: eval, limit: 2000}
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.dev.jsonl", name: nq_open, use: eval, limit: 2000}

summarize:
  batch_size: 512

sweep:
  batch_size: 256
