"""Evaluate checkpoints beside the baselines and controls, and choose the best.

accelerate launch [--config_file accelerate_configs/ddp.yaml] eval/sweep.py [RUN] [CHECKPOINT ...]
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
