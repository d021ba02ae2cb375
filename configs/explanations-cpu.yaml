# The uncertainty of a small model's explanations, on a CPU. See docs/explanations.md.
#
#   REFLECTUNE_DATA=FOLDER reflectune explain --config configs/explanations-cpu.yaml
#
# FOLDER holds the three benchmarks' own files.
stages: [explain]

questions:
  limit: 50
  sets:
    - {name: gsm8k, source: "${REFLECTUNE_DATA}/gsm8k/test.jsonl", use: test}
    - {name: svamp, source: "${REFLECTUNE_DATA}/svamp/SVAMP.json", use: test}
    - {name: strategyqa, source: "${REFLECTUNE_DATA}/strategyqa/dev.json", use: test}

policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

explain:
  paraphrase_rounds: 1
  words_tokens: 48
  chain_tokens: 224
  answer_tokens: 20
