"""Train with SelfReflect as the reward, from the SFT adapter. It first makes the samples and the adapter that it lacks.

accelerate launch [--config_file accelerate_configs/zero2.yaml] train/grpo.py [--config RECIPE] [--variant NAME]

--dry-run shows the cost. Any recipe key can follow, such as --questions.source my.csv or --grpo.length_cost 0.0002.
"""

import sys

from reflectune.cli import main
from reflectune.train.grpo import train_grpo

if __name__ == "__main__":
    main(["grpo", *sys.argv[1:]], fit=train_grpo)
