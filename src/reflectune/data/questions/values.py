"""Turning a row's values into a question's text, answers and options, or saying why they are not that."""

import ast
import json
import re
import warnings
from decimal import Decimal
from typing import Any

from reflectune.data.files.text import UnreadableCell, shown, whole_text
from reflectune.data.questions.question import OPTION_LETTERS, Split
from reflectune.errors import UserError

_QUOTED = r"""(?:'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")"""
# Commas are optional because NumPy prints ['a' 'b'], which Python would read as the one text "ab".
_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}\s*+,?\s*+)*+\]")
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def text_of(value: Any, part: str) -> str:
    """Return one value as text without outer white space. Text is never read as a number or as missing."""
    if isinstance(value, str):
        return whole_text(value.strip())
    if value is None or value != value:  # NaN is how data frames store an empty cell
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return str(value).removesuffix(".0")
    if isinstance(value, UnreadableCell):
        raise UserError(f"the cell for {part} {value.reason}")
    raise UserError(f"expected text for {part}, not {shown(value)}; name a column of text with columns.{part}")


def texts_of(value: Any, part: str) -> list[str]:
    """Return one value or a list of them, without the empty and the repeated."""
    texts = (text_of(item, part) for item in (value if isinstance(value, list) else [value]))
    return [text for text in dict.fromkeys(texts) if text]


def list_in_cell(cell: Any) -> Any:
    """Read a cell that spells out a list of quoted texts. Any other, such as `[0, 1]`, stays as it is."""
    if not isinstance(cell, str) or not _LIST.fullmatch(cell := cell.strip()):
        return cell
    return [_unquoted(text) if "\\" in text else text[1:-1] for text in re.findall(_QUOTED, cell)]


def _unquoted(text: str) -> str:
    try:
        return json.loads(text)  # first, since only JSON joins the two escapes of an emoji
    except ValueError:
        try:
            with warnings.catch_warnings(action="error"):
                return ast.literal_eval(text)
        except (SyntaxError, ValueError):
            raise UserError(f"the list item {shown(text)} has a stray backslash; write it twice") from None


def options_of(value: Any, answers: list[str], fewest: int = 2) -> tuple[list[str], list[str]]:
    """Return the options, and the letters of those that `answers` name by label, letter or text."""
    labels = None
    if isinstance(value, dict):
        is_arc = all(isinstance(value.get(name), list) for name in ("label", "text"))
        labels, value = (value["label"], value["text"]) if is_arc else (list(value), list(value.values()))
    elif not isinstance(value, list):
        if text_of(value, "choices"):
            raise UserError(f'the choices {shown(value)} are not a list; write ["x", "y"], or use columns A, B, ...')
        value = []
    options = [text_of(option, "choices") for option in value]
    while options and not options[-1]:  # a table has as many columns as its longest question needs
        options.pop()
    if not options:
        return [], answers
    if not fewest <= len(options) <= len(OPTION_LETTERS) or not all(options):
        raise UserError(f"the choices {shown(options)} must be 2 to {len(OPTION_LETTERS)} texts, none of them empty")
    marks = [text_of(label, "choices").casefold() for label in labels or OPTION_LETTERS][: len(options)]
    letters = [letter for answer in answers for letter in _letters(answer, options, marks, labels is not None)]
    return options, list(dict.fromkeys(letters))


def _letters(answer: str, options: list[str], marks: list[str], labelled: bool) -> list[str]:
    by_mark = [OPTION_LETTERS[i] for i, mark in enumerate(marks) if mark == answer.casefold().strip("().")]
    by_text = [OPTION_LETTERS[i] for i, option in enumerate(options) if option == answer]
    by_text = by_text or [OPTION_LETTERS[i] for i, text in enumerate(options) if text.casefold() == answer.casefold()]
    if by_mark and by_text and by_mark[0] not in by_text and not labelled:
        raise UserError(
            f"the answer {shown(answer)} is the letter of one choice and the text of another; "
            'label the choices, as in {"A": "x", "B": "y"} or with columns A, B, ..., and give the letter'
        )
    if not by_mark and not by_text:
        raise UserError(f"the answer {shown(answer)} is none of the choices {shown(options)}; give its letter or text")
    return by_mark or by_text


def split_of(value: Any) -> Split | None:
    """Read a split column. An empty cell leaves the split to the hash."""
    name = text_of(value, "split").casefold()
    if name and name not in _SPLITS:
        raise UserError(f"the split {shown(name)} is unknown; write train, dev or test, or leave it empty")
    return _SPLITS.get(name)
