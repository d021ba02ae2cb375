"""Draw each question's greedy answer and its three sample sets.

accelerate launch [--config_file accelerate_configs/ddp.yaml] data_gen/sample.py [--config RECIPE]
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
