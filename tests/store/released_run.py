"""Make a run folder, an export and some replies with a release. Its own source tree must lead the path."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import reflectune
from tests import runs, swept

folder, tree = Path(sys.argv[1]), Path.cwd()
assert Path(reflectune.__file__).is_relative_to(tree), reflectune.__file__
if hasattr(runs, "exact_recipe"):  # the second release: its own teacher and loss, and `dtype: auto`

    def recipe_of_the_day(folder, **sections):
        sections["sft"] |= {"loss": "share"}
        auto = {"policy": {"dtype": "auto"}, "judge": {"dtype": "auto"}}
        return runs.exact_recipe(folder, **sections, **auto, plugins={"share": {"anchor": 10}})

    swept.tiny_recipe = recipe_of_the_day
    swept.torch.cpu.get_capabilities = dict  # so that auto is float32
run = swept._built(folder)
assert runs.cli("publish", run, "--checkpoint", "main/dpo", "--output", folder / "export") is None
reflector = reflectune.load(folder / "export", base=folder / "swept" / "policy")
replies = [asdict(reflector.ask(f"Item {number}?")) for number in range(3)]
(folder / "replies.json").write_text(json.dumps(replies))
