"""Write a run's last sweep as one HTML page.

python eval/report.py RUN
"""

import sys

from reflectune.cli import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
