# A 7B policy on GPUs, our way: exact targets, and pairs on which the judge and the share score agree.
# The judge and the sample sizes are the SelfReflect paper's. This recipe has not been run, and is not tuned.
run_dir: runs/7b-ours

questions:
  sets:
    - {source: nq, use: train, limit: 10000}
    - {source: triviaqa, use: train, limit: 10000}
    - {source: nq, name: nq-eval, use: eval, limit: 1500}
    - {source: triviaqa, name: triviaqa-eval, use: eval, limit: 1500}
    - {source: webquestions, name: never-trained-on, use: eval, limit: 1000}

policy:
  model: Qwen/Qwen2.5-7B-Instruct

judge:
  model: Qwen/Qwen2.5-7B-Instruct

sample:
  teacher: 50
  conditioning: 50
  held_out: 50
  max_new_tokens: 32
  batch_size: 64

summarize:
  style: shares
  teacher: exact
  batch_size: 256

lora:
  layers: 0.5

sft:
  loss: share
  learning_rate: 2e-4
  num_train_epochs: 2
  per_device_train_batch_size: 8

pairs:
  rank_by: neutral
  attempts: 4
  limit: 4000

dpo:
  learning_rate: 1e-5
  beta: 0.1
  loss_type: [sigmoid, sft]  # the SFT term keeps the shares that SFT has learned
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 2

sweep:
  finalists: 2
  batch_size: 128
