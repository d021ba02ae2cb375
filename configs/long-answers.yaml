# Questions with retrieved passages and answers of several sentences, at a size that a CPU can run.
# The passages go to the policy and the summarizer, never to the judge.
run_dir: runs/long-answers

questions:
  source: hotpotqa  # or your own file, with a context column
  format: long  # asks for sentences, and groups them by entailment
  grader: model  # or your own function, as file.py:function
  limit: 24
  dev_share: 0.25
  test_share: 0.25

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 12  # cost grows with the square of an answer's length

grader:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

sample:
  teacher: 5
  conditioning: 5
  held_out: 3
  max_new_tokens: 80
  batch_size: 8

summarize:
  style: prose
  teacher: tally  # with a summarizer of 7B or more, use sample_and_summarize
  max_answers: 2
  max_new_tokens: 160
  baselines: [repeated_greedy]

sft:
  num_train_epochs: 1
  per_device_train_batch_size: 1

pairs:
  attempts: 1
  per_question: 1
  max_words: 150

dpo:
  per_device_train_batch_size: 1

sweep:
  snapshots: false
  columns: [selfreflect, accuracy]
