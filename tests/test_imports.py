"""The import rules of docs/architecture.md."""

from pathlib import Path

from importlinter.cli import lint_imports


def test_imports_point_down():
    assert lint_imports(config_filename=str(Path(__file__).parents[1] / ".importlinter"), no_cache=True) == 0
