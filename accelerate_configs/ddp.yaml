# Data parallel: every process holds the whole model. Pass --num_processes for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
mixed_precision: "no"  # policy.dtype in the recipe decides
