# A 7B policy on GPUs, with the SelfReflect paper's method: sample-and-summarize targets in prose, ranked as written,
# with its judge and sample sizes. The prompts and the training options are ours. This recipe has not been run.
run_dir: runs/7b-paper

questions:
  sets:
    - {source: nq, use: train, limit: 10000}
    - {source: nq, name: nq-eval, use: eval, limit: 1500}

policy:
  model: Qwen/Qwen2.5-7B-Instruct

judge:
  model: Qwen/Qwen2.5-7B-Instruct
  max_clozes: 64 # ours: the paper hides every word of 50 answers in turn, which is hundreds of chats for each summary

sample:
  teacher: 50
  conditioning: 50
  held_out: 50
  instruction: Answer briefly and directly.
  examples: false
  max_new_tokens: 96
  batch_size: 32

summarize:
  style: prose
  teacher: sample_and_summarize
  max_new_tokens: 192
  batch_size: 64

sft:
  learning_rate: 2e-4
  num_train_epochs: 2
  per_device_train_batch_size: 8

pairs:
  rank_by: as_written
  max_words: 120
  limit: 2000
  margin: 0.005 # wide enough for the noise of max_clozes

dpo:
  learning_rate: 1e-5
  beta: 0.1
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 2

sweep:
  finalists: 2
  batch_size: 128
