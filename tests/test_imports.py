"""The import rules of docs/developing.md."""

import subprocess
import sys
from pathlib import Path


def test_imports_point_down():
    # In its own process, because it disables every logger that exists, and later tests read those.
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
