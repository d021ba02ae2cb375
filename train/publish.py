"""Export a checkpoint with its model card, and upload it if a repository is named.

python train/publish.py RUN [--checkpoint NAME] [--merge] [--repo HUB_ID]
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["publish", *sys.argv[1:]])
