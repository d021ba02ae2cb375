# The SelfReflect paper's table (arXiv 2505.20295): greedy, basic, CoT and sample-and-summarize, in prose and scored as
# written, with its judge and sample sizes. The prompts are ours. Nothing is trained. At this size it has not been run.
run_dir: runs/selfreflect-paper
stages: [sample, summarize, sweep, report]

models:  # or --models "[A, B]"; one judge scores them all
  - Qwen/Qwen2.5-1.5B-Instruct
  - Qwen/Qwen2.5-7B-Instruct

questions:
  sets:
    - {source: nq, use: test}
    - {source: triviaqa, use: test}
    - {source: mmlu, use: test}
    - {source: hotpotqa, use: test}
  limit: 1000  # of each set

judge:
  model: Qwen/Qwen2.5-7B-Instruct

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
  baselines: [cot, repeated_greedy]  # the second is our control: what the reference's layout alone earns
  max_new_tokens: 384
  batch_size: 64

sweep:
  splits: [test]
  columns: [selfreflect]
  batch_size: 128
