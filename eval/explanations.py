"""Measure how far a model's explanations can be trusted.

accelerate launch [--config_file accelerate_configs/ddp.yaml] eval/explanations.py [--config RECIPE]
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["explain", *sys.argv[1:]])
