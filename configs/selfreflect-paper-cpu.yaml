# The SelfReflect paper's table at a size for a CPU. REFLECTUNE_DATA is a folder that holds the files below.
extends: selfreflect-paper.yaml
run_dir: runs/selfreflect-paper-cpu

models: [HuggingFaceTB/SmolLM2-135M-Instruct]

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/nq_open/NQ-open.dev.jsonl", name: nq, use: test}
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa, use: test}
    - {source: "${REFLECTUNE_DATA}/mmlu/test", name: mmlu, use: test}
    - {source: "${REFLECTUNE_DATA}/hotpotqa/hotpotqa_100.json", name: hotpotqa, use: test}
  limit: 6

judge:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_clozes: 4

sample:
  teacher: 6
  conditioning: 6
  held_out: 3
  instruction: null  # a small model answers briefly only after example turns
  examples: true
  max_new_tokens: 24

summarize:
  max_new_tokens: 64
