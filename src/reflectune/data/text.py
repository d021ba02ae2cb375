"""Text files and their limits, and the YAML of recipes, in which `1e-5` is a number and `no` and `007` are text."""

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import yaml

from reflectune.common import UserError, first_line

RECORD_CHARS = 16_000_000  # a HotpotQA record has about 8,000
NESTING = 64  # StrategyQA's records, the deepest among the presets, have 6 levels
RECIPE_CHARS = 100_000  # the YAML parser is pure Python, and needs about a second for as much
EXPANDED_CHARS = 1_000_000  # of a recipe with every alias written out, where each value counts one more

_WORDS = {"true": True, "false": False, "null": None, "~": None}
_WHOLE = r"(0|[1-9][0-9]{0,30}(_[0-9]{3})*)"
_INTEGER = re.compile(rf"[-+]?{_WHOLE}")
_FLOAT = re.compile(rf"[-+]?({_WHOLE}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,2}})?")


class Record(NamedTuple):
    """One row of a file, with its place for messages, such as `questions.csv, row 3`."""

    where: str
    values: Any
    from_cells: bool = False  # a table's cell can hold a list only by spelling it out


@dataclass(frozen=True)
class UnreadableCell:
    """A spreadsheet cell that is an error only in a column that is used."""

    reason: str


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put the place before any `UserError`."""
    try:
        yield
    except UserError as error:
        error.args = (f"{where}: {error}",)
        raise


def too_long(where: object) -> UserError:
    return UserError(f"{where}: a record is longer than the limit of {RECORD_CHARS:,} characters; shorten or split it")


def too_deep(where: object) -> UserError:
    return UserError(f"{where}: values are nested deeper than the limit of {NESTING} levels; flatten them")


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def shown(value: object) -> str:
    """Quote a value for a message: short, on one line, and with terminal escapes spelt out."""
    short = reprlib.Repr()
    short.maxstring, short.maxlist, short.maxlevel = 60, 12, 2
    return short.repr(value)


def whole_text(text: str) -> str:
    """Refuse half of a surrogate pair, which JSON can spell but no file or tokenizer takes."""
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"{shown(text)} holds half of a Unicode character; remove that escape")
    return text


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 text, with or without a byte-order mark and with any line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text; save it as UTF-8 (in Excel, as "CSV UTF-8")') from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Read a file of `key: value` settings."""
    with open_text(Path(path)) as file:
        text = file.read(RECIPE_CHARS + 1)
    try:
        value = _Loader(text, str(path)).document()
    except yaml.MarkedYAMLError as error:
        marks = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        raise UserError(
            f"{path}, line {' to '.join(map(str, marks))}: not valid YAML ({error.problem}); "
            "indent with spaces, and put single quotes round text that holds : # { * or \\"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: an escape that is no character
        raise UserError(f"{path}: not valid YAML ({first_line(error)}); remove that character") from None
    if value is None:  # as a failed copy leaves it: the defaults would run, and look like a result
        raise UserError(f"{path} is empty; write settings in it as `key: value`")
    if not isinstance(value, dict):
        raise UserError(f"{path} holds {shown(value)}, not settings; write them as `key: value`")
    return value


def parse_value(text: str) -> Any:
    """Read one value from the command line. What is no number, word, list or mapping stays exactly as typed."""
    if text.startswith(("[", "'", '"')) or re.match(r"\{\s*(\}$|[\"']?[\w.-]+[\"']?\s*:)", text):
        try:
            return _Loader(text, f"the value {shown(text)}").document()
        except (yaml.YAMLError, ValueError, OverflowError):
            return text  # such as the prompt "[INST] {question}"
    return _scalar(text)


def _scalar(text: str) -> Any:
    if len(text) < 100 and _FLOAT.fullmatch(text):
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    return _WORDS.get(text.lower(), text)


class _Loader(yaml.SafeLoader):
    """YAML with our scalars and limits, and with no tag and no repeated key."""

    def __init__(self, text: str, name: str) -> None:
        if len(text) > RECIPE_CHARS:
            raise UserError(f"{name} is longer than the limit of {RECIPE_CHARS:,} characters; shorten it")
        super().__init__(text)
        self.name, self.size = name, 0

    def document(self) -> Any:
        try:
            values = [self.value(self.get_node()) for _ in iter(self.check_node, False)]
        except RecursionError:
            raise too_deep(self.name) from None
        if len(documents := [value for value in values if value is not None]) > 1:
            raise UserError(f"{self.name} holds a second document; remove the --- above it")
        return documents[0] if documents else None

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return "untagged"

    def value(self, node: Any, level: int = 0) -> Any:
        """Build each use of an alias afresh, so that overriding one leaves the others alone."""
        where = f"{self.name}, line {node.start_mark.line + 1}"
        self.size += 1 + len(node.value) if node.id == "scalar" else 1
        if self.size > EXPANDED_CHARS:
            raise UserError(f"{self.name}: aliases expand past the limit of {EXPANDED_CHARS:,} characters; use fewer")
        if level > NESTING:
            raise too_deep(where)
        if node.tag not in ("untagged", self.DEFAULT_SCALAR_TAG):
            raise UserError(f"{where}: the tag {shown(node.tag)} has no meaning here; remove it")
        if node.id == "scalar":  # JSON spells an emoji as two escapes, which PyYAML leaves apart
            text = whole_text(node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
            return text if node.style or node.tag != "untagged" else _scalar(text or "null")
        if node.id == "sequence":
            return [self.value(item, level + 1) for item in node.value]
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, item in node.value:
            where, value = f"{self.name}, line {key.start_mark.line + 1}", self.value(item, level + 1)
            if key.id != "scalar":
                raise UserError(f"{where}: a key must be a word; put quotes round text that starts with {{")
            if key.value in lines:
                raise UserError(f"{where}: the key {shown(key.value)} is on line {lines[key.value]} too; keep one")
            lines[key.value] = key.start_mark.line + 1
            if key.value != "<<" or key.style:
                values[key.value] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise UserError(f"{where}: << merges settings, not {shown(merged)}; give it an alias")
                values = merged | values
        return values
