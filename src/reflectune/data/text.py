"""Text files and their limits, and the YAML of recipes, in which `1e-5` is a number and `no` and `007` are text."""

import copy
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import yaml

from reflectune.common import UserError, first_line

RECORD_CHARS = 16_000_000  # a HotpotQA record has about 8,000
NESTING = 64  # StrategyQA's records, the deepest among the presets, have 6 levels
WORKBOOK_BYTES = 500_000_000  # unpacked
RECIPE_CHARS = 100_000  # the YAML parser is pure Python, and needs about a second for as much
EXPANDED_CHARS = 1_000_000  # of a recipe with every alias written out, where each value counts one more


def too_long(where: object) -> UserError:
    return UserError(f"{where}: a record is longer than the limit of {RECORD_CHARS:,} characters; shorten or split it")


def too_deep(where: object) -> UserError:
    return UserError(f"{where}: values are nested deeper than the limit of {NESTING} levels; flatten them")


class Record(NamedTuple):
    """One row of a file, with its place for messages, such as `questions.csv, row 3`."""

    where: str
    values: Any
    from_cells: bool = False  # a table's cell can hold a list only by spelling it out


class UnreadableCell(NamedTuple):
    """A spreadsheet cell that cannot be read. It is an error only in a column that is used."""

    reason: str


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


def column_key(name: object) -> str:
    """Return a column's name without case and the spaces round it."""
    return str(name).strip().casefold()


def shown(value: object) -> str:
    """Quote a value for a message: short, on one line, and with terminal escapes spelt out."""
    short = reprlib.Repr()
    short.maxstring, short.maxlist, short.maxlevel = 60, 12, 2
    return short.repr(value)


def whole_text(text: str) -> str:
    """Refuse half of a surrogate pair, which JSON can spell but no file or tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{shown(text)} holds half of a Unicode character; remove that escape") from None
    return text


_WORDS = {"true": True, "false": False, "null": None, "~": None}
_WHOLE = r"(0|[1-9][0-9]{0,30}(_[0-9]{3})*)"
_INTEGER = re.compile(rf"[-+]?{_WHOLE}")
_FLOAT = re.compile(rf"[-+]?({_WHOLE}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,2}})?")


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Read a file of `key: value` settings."""
    with open_text(Path(path)) as file:
        text = file.read(RECIPE_CHARS + 1)
    try:
        value = _Builder(text, str(path)).document()
    except yaml.MarkedYAMLError as error:
        marks = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        raise UserError(
            f"{path}, line {' to '.join(map(str, marks))}: not valid YAML ({error.problem}); "
            "indent with spaces, and put single quotes round text that holds : # { or \\"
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
            return _Builder(text, f"the value {shown(text)}").document()
        except (yaml.YAMLError, ValueError, OverflowError):
            return text  # such as the prompt "[INST] {question}"
    return _plain(text)


def _plain(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) < 100 and _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) and len(text) < 100 else text


class _Node(NamedTuple):
    value: Any
    size: int  # with aliases written out
    depth: int


class _Builder:
    """Builds values from the parser's events, so that each limit is met before what lies past it is built."""

    def __init__(self, text: str, name: str) -> None:
        if len(text) > RECIPE_CHARS:
            raise UserError(f"{name} is longer than the limit of {RECIPE_CHARS:,} characters; shorten it")
        self.name = name
        self.events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
        self.anchors: dict[str, _Node] = {}
        self.size = 0

    def document(self) -> Any:
        value = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                if value is None:
                    value = self.node(event, 0).value
                elif self.node(event, 0).value is not None:
                    raise UserError(f"{self.where(event)}: a second document starts; remove the --- above it")
        return value

    def where(self, event: Any) -> str:
        return f"{self.name}, line {event.start_mark.line + 1}"

    def node(self, event: Any, level: int) -> _Node:
        if level > NESTING:
            raise too_deep(self.where(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise UserError(f"{self.where(event)}: *{event.anchor} has no finished &{event.anchor} above; add one")
            node = self.anchors[str(event.anchor)]
            if level + node.depth > NESTING:
                raise too_deep(self.where(event))
            return node._replace(value=copy.deepcopy(node.value))  # so that overriding one use leaves the others alone
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise UserError(f"{self.where(event)}: the tag {shown(event.tag)} has no meaning here; remove it")
        if isinstance(event, yaml.ScalarEvent):
            text = whole_text(event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
            value = text if event.style or event.tag else _plain(text) if text else None
            node = _Node(value, len(text) + 1, 0)
        else:
            node = self.collection(event, level)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def collection(self, start: Any, level: int) -> _Node:
        items, size, depth = [], 1, 1
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            node = self.node(event, level + 1)
            items.append((event, node.value))
            size, depth = size + node.size, max(depth, node.depth + 1)
            self.count(node.size if isinstance(event, yaml.AliasEvent | yaml.ScalarEvent) else 1, event)
        if isinstance(start, yaml.SequenceStartEvent):
            return _Node([value for _, value in items], size, depth)
        return _Node(self.mapping(items), size, depth)

    def count(self, size: int, event: Any) -> None:
        self.size += size
        if self.size > EXPANDED_CHARS:
            raise UserError(
                f"{self.where(event)}: aliases expand past the limit of {EXPANDED_CHARS:,} characters; use fewer"
            )

    def mapping(self, items: list[tuple[Any, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for (event, _), (_, value) in zip(items[::2], items[1::2], strict=True):
            if not isinstance(event, yaml.ScalarEvent):
                raise UserError(f"{self.where(event)}: a key must be a word; put quotes round text that starts with {{")
            if event.value in lines:
                raise UserError(
                    f"{self.where(event)}: the key {shown(event.value)} is on line {lines[event.value]} too; keep one"
                )
            lines[event.value] = event.start_mark.line + 1  # type: ignore[union-attr]
            if event.value != "<<" or event.style:
                values[event.value] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise UserError(f"{self.where(event)}: << merges settings, not {shown(merged)}; give it an alias")
                values = merged | values
        return values
