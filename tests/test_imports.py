"""The import rules of docs/developing.md."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp


def test_imports_point_down():
    # In its own process, because it disables every logger that exists, and later tests read those.
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_modules_form_a_circle():
    """Imports inside functions and those for types alone count too."""
    graph = grimp.build_graph("reflectune", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "reflectune.train.grpo" in imports["reflectune"]  # which is for types alone
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
