# The EAGLE paper's table at a size for a CPU. REFLECTUNE_DATA is a folder that holds the files below.
extends: eagle-paper.yaml
run_dir: runs/eagle-paper-cpu

models: [HuggingFaceTB/SmolLM2-135M-Instruct]

questions:
  sets:
    - {source: "${REFLECTUNE_DATA}/triviaqa/topics.dpr.trivia.test.subset.txt", name: triviaqa, use: eval}
    - {source: "${REFLECTUNE_DATA}/gsm8k/test.jsonl", name: gsm8k, use: eval}
    - {source: "${REFLECTUNE_DATA}/mmlu/test", name: mmlu, use: eval}
  limit: 70

sample:
  teacher: 4
  max_new_tokens: 24
