"""Write the SFT targets, and the baselines and controls of the evaluation questions.

accelerate launch [--config_file accelerate_configs/ddp.yaml] data_gen/summarize.py [--config RECIPE]
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["summarize", *sys.argv[1:]])
