# One process, on the first GPU or on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # policy.dtype in the recipe decides
