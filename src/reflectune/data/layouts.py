"""The layouts in which datasets hold their questions, and the values in their cells."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count
from typing import Any

from reflectune.common import UserError
from reflectune.data.question import OPTION_LETTERS, Split
from reflectune.data.records import keyed
from reflectune.data.text import Record, UnreadableCell, column_key, shown, whole_text
from reflectune.settings.protocol import AnswerFormat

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


Row = dict[str, Any]

# What each part of a question may be called, where neither a layout nor the user says otherwise.
USUAL_NAMES = {
    "question": ("question", "questions"),
    "answers": ("answer", "answers", "answerkey"),
    "context": ("context", "passage", "passages"),
    "choices": ("choices", "options"),
    "id": ("id", "_id", "qid", "question_id"),
    "split": ("split",),
    "messages": ("messages", "conversations"),
    "system": ("system",),
    "history": ("history",),
}


@dataclass(frozen=True)
class Layout:
    """Rows that have the columns `needs` and pass `fits`, and the parts of them that differ from the usual."""

    needs: set[str]
    parts: Mapping[str, Callable[[Row], Any]] = field(default_factory=dict)
    fits: Callable[[Row], object] = lambda row: True
    format: AnswerFormat | None = None
    grader: str | None = None
    fewest_choices: int = 2


def _final_number(row: Row) -> str | None:
    match = re.search(r"\s#### (-?[\d,.]+)\s*$", row["answer"]) if isinstance(row["answer"], str) else None
    return match[1].replace(",", "") if match else None


def _story(row: Row) -> Any:
    parts = [row["body"], row["question"]]
    return " ".join(part.strip() for part in parts) if all(isinstance(part, str) for part in parts) else parts


def _aliases(row: Row) -> list[Any]:
    """The canonical answer first. The unlabelled test split has "<unk>" for it."""
    answer = {name.casefold(): value for name, value in row["answer"].items()}
    aliases = answer.get("aliases") or []
    names = [answer["value"], *(aliases if isinstance(aliases, list) else [aliases])]
    return [name for name in names if name != "<unk>"]


def _passages(row: Row) -> list[str] | None:
    """Return HotpotQA's paragraphs under their titles. Its sentences carry their own leading space."""
    pairs = row["context"]
    try:
        if isinstance(pairs, dict):
            pairs = list(zip(pairs["title"], pairs["sentences"], strict=True))
        if isinstance(pairs, list) and all(isinstance(sentences, list) for _, sentences in pairs):
            return [f"{title}: {''.join(sentences).strip()}" for title, sentences in pairs]
    except (KeyError, TypeError, ValueError):
        pass
    return None


def _lettered_columns(row: Row) -> dict[str, Any]:
    options = {}
    for letter in OPTION_LETTERS:
        if letter.lower() not in row:
            break
        options[letter] = row[letter.lower()]
    return options


def _is_mmlu(row: Row) -> bool:
    choices = row["choices"]
    four_texts = isinstance(choices, list) and [type(choice) for choice in choices] == [str] * 4
    return four_texts and type(row["answer"]) is int


def _mmlu_letter(row: Row) -> str:
    if not 0 <= row["answer"] < 4:
        raise UserError(f"the answer {row['answer']} counts four choices from 0, as in MMLU; give a letter or a text")
    return OPTION_LETTERS[row["answer"]]


def _indexed_options(row: Row) -> Any:
    options = list_in_cell(row["options"])
    fits = isinstance(options, list) and len(options) <= len(OPTION_LETTERS)
    return dict(zip(OPTION_LETTERS, options, strict=False)) if fits else options


def _indexed_letter(row: Row) -> Any:
    index, options = text_of(row["answer_index"], "answers"), _indexed_options(row)
    letters = dict(zip(map(str, count()), options, strict=False)) if isinstance(options, dict) else {}
    if index and letters and index not in letters:
        raise UserError(f"answer_index {shown(index)} is none of the {len(letters)} options; count them from 0")
    return letters.get(index, row.get("answer"))


def _is_mmlu_pro(row: Row) -> bool:
    """Another file's index may count from 1, so without MMLU-Pro's own columns it must agree with the letter."""
    index = str(row["answer_index"])
    agrees = dict(zip(map(str, count()), OPTION_LETTERS, strict=False)).get(index, "?") == row.get("answer")
    return agrees or "cot_content" in row or "src" in row


def _listed_answers(column: str) -> Layout:
    parts = {"answers": lambda row: list_in_cell(row[column])}
    return Layout({"question", column}, parts, lambda row: row.keys().isdisjoint(USUAL_NAMES["answers"]))


def rows_within(record: Record) -> Iterator[Record]:
    """Yield a record, or each question of one of SQuAD's articles or paragraphs, with its passage."""
    row = record.values
    inner = "paragraphs" if "paragraphs" in row else "qas"
    if "question" in row or not isinstance(row.get(inner), list):
        yield record
        return
    for number, item in enumerate(row[inner], 1):
        part = keyed(Record(f"{record.where}, {'question' if inner == 'qas' else 'paragraph'} {number}", item))
        yield from rows_within(Record(part.where, {"context": row.get("context"), **part.values}))


def _is_squad(row: Row) -> bool:
    spans = row["answers"] if isinstance(row["answers"], list) else [row["answers"]]
    return bool(spans) and all(isinstance(span, dict) and "text" in map(column_key, span) for span in spans)


def _span_texts(row: Row) -> list[Any]:
    """SQuAD's own files have an object for each span; the Hub's have one object of lists."""
    spans = row["answers"] if isinstance(row["answers"], list) else [row["answers"]]
    texts = [text for span in spans for name, text in span.items() if column_key(name) == "text"]
    return [one for text in texts for one in (text if isinstance(text, list) else [text])]


# The first that fits a row reads it. NQ-open and ARC need no entry: their columns have the usual names.
LAYOUTS = {
    "svamp": Layout({"body", "question", "equation"}, {"question": _story}, format="number"),
    "webquestions": Layout({"qtext"}, {"question": lambda row: row["qtext"]}),
    "simpleqa": Layout({"problem", "metadata"}, {"question": lambda row: row["problem"]}, grader="model"),
    "simpleqa_bare": Layout({"problem"}, {"question": lambda row: row["problem"]}, lambda row: "question" not in row),
    "hotpotqa": Layout({"question", "context"}, {"context": _passages}, _passages),
    "mmlu_pro": Layout(
        {"question", "options", "answer_index"},
        {"choices": _indexed_options, "answers": _indexed_letter},
        _is_mmlu_pro,
        fewest_choices=1,
    ),
    "squad": Layout({"question", "answers"}, {"answers": _span_texts}, _is_squad),
    "popqa": _listed_answers("possible_answers"),
    "popqa_in_words": _listed_answers("possible answers"),
    "mmlu_columns": Layout({"question", "a", "b"}, {"choices": _lettered_columns}),
    "mmlu": Layout(
        {"question", "choices", "answer"},
        {"choices": lambda row: dict(zip("ABCD", row["choices"], strict=True)), "answers": _mmlu_letter},
        _is_mmlu,
    ),
    "triviaqa": Layout(
        {"question", "answer"},
        {"answers": _aliases},
        lambda row: isinstance(row["answer"], dict) and {"value", "aliases"} <= set(map(str.casefold, row["answer"])),
    ),
    "gsm8k": Layout({"question", "answer"}, {"answers": _final_number}, _final_number, format="number"),
    "strategyqa": Layout(
        {"question", "answer"},
        {"answers": lambda row: "yes" if row["answer"] else "no"},
        lambda row: isinstance(row["answer"], bool),
        format="yes_no",
    ),
}
QUESTION_COLUMNS = (*USUAL_NAMES["question"], "qtext", "problem")


def headerless_columns(cells: list[Any]) -> list[str] | None:
    """Name the columns of the two known tables that have no header: MMLU's, and the open-domain topics files."""
    texts = [str(cell).strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) == 6 and texts[5] in ("A", "B", "C", "D"):
        return ["question", "a", "b", "c", "d", "answer"]
    if len(texts) == 2 and texts[1].startswith(("['", '["')) and texts[1].endswith("]"):
        return ["question", "answers"]
    return None
