"""Rank candidate summaries by SelfReflect into DPO pairs.

accelerate launch [--config_file accelerate_configs/ddp.yaml] data_gen/pairs.py [--config RECIPE]
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["pairs", *sys.argv[1:]])
