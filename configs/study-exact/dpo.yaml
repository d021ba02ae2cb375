# DPO from the first seed's SFT adapter.
extends: ../study-exact.yaml
stages: [sample, summarize, sft, pairs, dpo]
