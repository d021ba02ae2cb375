# ZeRO-3 on several machines that share the run folder. Start it on each of them, with that machine's
# --machine_rank and the first one's --main_process_ip. num_processes counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 16
mixed_precision: "no"  # policy.dtype in the recipe decides
main_process_port: 29500
rdzv_backend: static
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto  # from the recipe
  gradient_clipping: auto  # from the recipe
  zero3_init_flag: true  # shard while loading
