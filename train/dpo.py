"""Train on ranked pairs. It first makes the samples, targets, SFT adapter and pairs that it lacks.

accelerate launch [--config_file accelerate_configs/zero2.yaml] train/dpo.py [--config RECIPE] [--variant NAME]

--dry-run shows the cost. Any recipe key can follow, such as --questions.source my.csv or --dpo.beta 0.05.
"""

import sys

from reflectune.cli import main
from reflectune.train.dpo import train_dpo

if __name__ == "__main__":
    main(["dpo", *sys.argv[1:]], fit=train_dpo)
