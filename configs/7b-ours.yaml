# A 7B policy on GPUs, our way: answer, then reflect, and DPO on its own lists.
# The judge, which is the policy, and the sample sizes are the SelfReflect paper's. This recipe has not been run, and is not tuned.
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

sample:
  batch_size: 64

summarize:
  batch_size: 256

pairs:
  limit: 4000

dpo:
  learning_rate: 1e-5
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 2

sweep:
  finalists: 2
  batch_size: 128
