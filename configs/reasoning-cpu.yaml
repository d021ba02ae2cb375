# Doubt about step-by-step arithmetic, at a size that a CPU can run. The word problems are made by rule.
# The base model writes each chain, and the adapter then states the shares of the final numbers.
run_dir: runs/reasoning-cpu
stages: [sample, summarize, sft, sweep, report]

questions:
  source: sums
  format: number
  limit: 500
  dev_share: 0.1
  test_share: 0.3

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

sample:
  instruction: Think step by step, and end with the answer.
  examples:  # they keep the chains short
    - ["A bus has 15 passengers. Then 8 get off and 12 get on. How many are on it now?", "15 - 8 = 7. 7 + 12 = 19. The answer is 19."]
    - ["A box holds 6 eggs. How many eggs are in 14 boxes?", "14 * 6 = 84. The answer is 84."]
    - ["Three friends share 36 nuts equally, and one eats 5. How many has that one left?", "36 / 3 = 12. 12 - 5 = 7. The answer is 7."]
  max_new_tokens: 80
  temperature: 0.7
  teacher: 5  # each is a training row, labelled by the others
  conditioning: 0
  held_out: 10  # the truth of an evaluation question

summarize:
  max_answers: 6
  max_new_tokens: 24  # of the untrained model's own summary
  baselines: []

sft:
  num_train_epochs: 1
  per_device_train_batch_size: 18

sweep:
  snapshots: false
  columns: [shares, accuracy, confidence]
  confidences: [eagle, adapter_eagle, likelihood, self_consistency, stated]
