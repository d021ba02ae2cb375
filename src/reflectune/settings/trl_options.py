"""TRL's option names and plain types, read from its installed source: importing it takes ten seconds."""

import ast
import functools
import operator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PLAIN = {"int": int, "float": float, "bool": bool, "str": str, "None": type(None)}


@functools.cache
def trl_options(trainer: str) -> dict[str, Any]:
    """Return the fields of `SFTConfig`, `DPOConfig` or `GRPOConfig`, each with its type or `Any`."""
    return (
        _fields("transformers", "training_args.py", "TrainingArguments")
        | _fields("trl", "trainer/base_config.py", "_BaseConfig")
        | _fields("trl", f"trainer/{trainer}_config.py", f"{trainer.upper()}Config")
    )


def _fields(package: str, file: str, name: str) -> dict[str, Any]:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    module = ast.parse((Path(spec.origin).parent / file).read_bytes())
    config = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)
    fields = [node for node in config.body if isinstance(node, ast.AnnAssign)]
    return {ast.unparse(field.target): _type_of(ast.unparse(field.annotation)) for field in fields}


def _type_of(annotation: str) -> Any:
    members = annotation.split(" | ")
    return functools.reduce(operator.or_, map(_PLAIN.get, members)) if set(members) <= set(_PLAIN) else Any
