"""Compute the SelfReflect scores of your own summaries.

python eval/score.py --answers A.json --summaries S.json --judge MODEL
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["score", *sys.argv[1:]])
