# Every stage in a few minutes on two cores. Most questions are drills from a dozen templates, on which a 135M model's
# doubt is regular enough to be learned that fast. The figures show that the method works, and not how well on yours.
run_dir: runs/quickstart

questions:
  sets:
    - {source: drills, limit: 1200}
    - {source: demo, name: facts, limit: 100}
  dev_share: 0.05
  test_share: 0.12

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  max_clozes: 3

sample:
  temperature: 0.7
  instruction: Reply with one word or one number.
  examples:
    - ["What is the capital of France?", Paris]
    - ["What is 12 + 5?", "17"]
    - ["Which is a drink: stone or tea?", tea]
    - ["Which is older, 1066 or 1492?", "1066"]
    - ["Is snow hot or cold?", cold]
    - ["What is the opposite of up?", down]
    - ["What is 6 times 7?", "42"]
    - ["Is the Moon a planet?", "no"]
  conditioning: 10
  held_out: 3
  floor: 0.05
  max_new_tokens: 6

summarize:
  alternatives: 1
  max_answers: 2
  max_new_tokens: 12  # of the untrained model's own summary
  baselines: []
  batch_size: 128

sft:
  num_train_epochs: 1
  per_device_train_batch_size: 16
  save_steps: 0.5

pairs:
  limit: 12
  attempts: 3

dpo:
  per_device_train_batch_size: 8
  save_steps: 0.5

sweep:
  snapshots: false
  as_written: false
  judge_limit: 50
  batch_size: 128
  confidences: [eagle, adapter_eagle, likelihood, stated]
