"""Make a run folder, an export and some replies with the first release. Its own source tree must lead the path."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import reflectune
from tests.runs import cli
from tests.swept import _built

folder, tree = Path(sys.argv[1]), Path.cwd()
assert Path(reflectune.__file__).is_relative_to(tree), reflectune.__file__
run = _built(folder)
assert cli("publish", run, "--checkpoint", "main/dpo", "--output", folder / "export") is None
reflector = reflectune.load(folder / "export", base=folder / "swept" / "policy")
replies = [asdict(reflector.ask(f"Item {number}?")) for number in range(3)]
(folder / "replies.json").write_text(json.dumps(replies))
