# Data parallel: every process holds the whole model.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: auto  # torchrun's word: one for each visible GPU or, where there is none, for each core
main_process_ip: 127.0.0.1
mixed_precision: "no"  # policy.dtype in the recipe decides
