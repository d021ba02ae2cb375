"""Train a LoRA adapter on the teacher's summaries. It first makes the samples and targets that it lacks.

accelerate launch [--config_file accelerate_configs/zero2.yaml] train/sft.py [--config RECIPE] [--variant NAME]

--dry-run shows the cost. Any recipe key can follow, such as --questions.source my.csv or --sft.learning_rate 1e-4.
"""

import sys

from reflectune.cli import main
from reflectune.train.sft import train_sft

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]], fit=train_sft)
