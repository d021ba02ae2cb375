# DPO on top of the study's SFT adapter, with pairs ranked by the layout-neutral score. Run it after the study.
extends: ../study-cpu.yaml
stages: [pairs, dpo]
