# What `reflectune run` does with your own questions and no recipe: SFT alone, and no judge. It is the quickest way to
# learn whether the questions will do.
run_dir: runs/quickstart
stages: [sample, summarize, sft, sweep, report]

policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

summarize:
  baselines: []

sweep:
  columns: [shares, accuracy, confidence]
  confidences: [eagle, adapter_eagle, likelihood, stated]
  snapshots: false
