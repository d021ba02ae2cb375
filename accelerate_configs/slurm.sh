#!/bin/bash
# Run a recipe on Slurm, from the repository's root and with the environment active:
#
#   sbatch accelerate_configs/slurm.sh train/dpo.py --config RECIPE
#   sbatch accelerate_configs/slurm.sh -m reflectune run --config RECIPE
#
# A pre-empted job is requeued, and carries on where it stopped.
#SBATCH --job-name=reflectune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# SLURM_NODEID differs on each node, so the inner shell expands it.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file accelerate_configs/multi_node.yaml \
    --num_machines "$SLURM_NNODES" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first_node" \
    "$@"
