# ZeRO-3: the base model is sharded too.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: auto  # torchrun's word: one for each visible GPU or, where there is none, for each core
main_process_ip: 127.0.0.1
mixed_precision: "no"  # policy.dtype in the recipe decides
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto  # from the recipe
  gradient_clipping: auto  # from the recipe
  zero3_init_flag: true  # shard while loading
