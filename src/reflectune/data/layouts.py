"""Read a row as a question: by the columns that the user names, by a known dataset's layout, or by the usual names."""

import ast
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from reflectune.common import UserError
from reflectune.data.question import OPTION_LETTERS, Question, Split, messages_in, read_chat
from reflectune.data.records import keyed
from reflectune.data.tables import ColumnSpec
from reflectune.data.text import Record, UnreadableCell, column_key, shown, whole_text
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import QuestionSet

log = logging.getLogger(__name__)

Row = dict[str, Any]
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
# Read only where a row has none of the usual names.
RARER_NAMES = {"context": ("contexts", "retrieved_contexts", "retrieval_context")}
_QUESTION_COLUMNS = (*USUAL_NAMES["question"], "qtext", "problem", "user_input", *USUAL_NAMES["messages"])
_CURE = "call the column of questions `question`"
_NAME_IT = "name it with columns.question"
_ABSENT = object()  # a column that a row lacks, unlike one that is null
_QUOTED = r"""(?:'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")"""
# Commas are optional because NumPy prints ['a' 'b'], which Python would read as the one text "ab".
_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}\s*+,?\s*+)*+\]")
_SPLITS: dict[str, Split | None] = {
    "": None,  # leaves the split to the hash
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class ColumnError(UserError):
    """A fault that a set's `columns` could mend too. A log has no such option, so `read_questions` alone offers it."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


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
    raise ColumnError(f"expected text for {part}, not {shown(value)}; give text", f"name a column with columns.{part}")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _texts_of(value: Any, part: str) -> list[str]:
    """Return one value or a list of them, without the empty and the repeated."""
    return [text for text in dict.fromkeys(text_of(item, part) for item in _listed(value)) if text]


def _context_of(value: Any) -> str:
    """Join passages. A retriever's are objects, with the text beside a score or a source."""
    passages = _listed(value)
    for name in "text", "content", "page_content":
        passages = [one.get(name, one) if isinstance(one, dict) else one for one in passages]
    return "\n\n".join(_texts_of(passages, "context"))


def _list_in_cell(cell: Any) -> Any:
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


def _options_of(value: Any, answers: list[str], fewest: int) -> tuple[list[str], list[str]]:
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
    letters = []
    for answer in answers:
        by_mark = [i for i, mark in enumerate(marks) if mark == answer.casefold().strip("().")]
        alike = [i for i, option in enumerate(options) if option.casefold() == answer.casefold()]
        by_text = [i for i in alike if options[i] == answer] or alike
        if by_mark and by_text and by_mark[0] not in by_text and labels is None:
            raise UserError(
                f"the answer {shown(answer)} is the letter of one choice and the text of another; "
                'label the choices, as in {"A": "x", "B": "y"} or with columns A, B, ..., and give the letter'
            )
        if not by_mark and not by_text:
            raise UserError(f"the answer {shown(answer)} is none of the choices {shown(options)}; give its letter")
        letters += [OPTION_LETTERS[i] for i in by_mark or by_text]
    return options, list(dict.fromkeys(letters))


class Layout(NamedTuple):
    """Rows that have the columns `needs` and pass `fits`, and the parts of them that differ from the usual."""

    needs: set[str]
    parts: Mapping[str, Callable[[Row], Any]]
    fits: Callable[[Row], object] = lambda row: True
    format: AnswerFormat | None = None
    grader: str | None = None
    fewest_choices: int = 2


def _final_number(row: Row) -> str | None:
    match = re.search(r"\s#### (-?[\d,.]+)\s*$", row["answer"]) if isinstance(row["answer"], str) else None
    return match[1].replace(",", "") if match else None


def _story(row: Row) -> str:
    return " ".join(text_of(row[name], "question") for name in ("body", "question"))


def _aliases(row: Row) -> list[Any]:
    """The canonical answer first. TriviaQA's unlabelled test split has "<unk>" for it."""
    answer = {name.casefold(): value for name, value in row["answer"].items()}
    return [name for name in [answer["value"], *_listed(answer["aliases"])] if name != "<unk>"]


def _passages(row: Row) -> list[str] | None:
    """Return HotpotQA's paragraphs under their titles. Its sentences carry their own leading space."""
    pairs = row["context"]
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(pairs, dict):
            pairs = list(zip(pairs["title"], pairs["sentences"], strict=True))
        if isinstance(pairs, list) and all(isinstance(sentences, list) for _, sentences in pairs):
            return [f"{title}: {''.join(sentences).strip()}" for title, sentences in pairs]
    return None


def _lettered(options: Any) -> Any:
    """Label a list, so that an answer's letter cannot be taken for a choice's text."""
    fits = isinstance(options, list) and len(options) <= len(OPTION_LETTERS)
    return dict(zip(OPTION_LETTERS, options, strict=False)) if fits else options


def _lettered_columns(row: Row) -> dict[str, Any]:
    return {letter: row[letter] for letter in takewhile(row.__contains__, OPTION_LETTERS.lower())}


def _is_mmlu(row: Row) -> bool:
    return [type(choice) for choice in _listed(row["choices"])] == [str] * 4 and type(row["answer"]) is int


def _letter_at(index: Any, options: Any) -> str | None:
    letters = dict(zip(map(str, range(len(_listed(options)))), OPTION_LETTERS, strict=False))
    if (number := text_of(index, "answers")) and number not in letters:
        raise UserError(f"the index {shown(number)} is none of the {len(letters)} options; count them from 0")
    return letters.get(number)


def _is_mmlu_pro(row: Row) -> bool:
    """Another file's index may count from 1, so without MMLU-Pro's own columns it must agree with the letter."""
    pairs = [(str(index), letter) for index, letter in enumerate(OPTION_LETTERS)]
    return "cot_content" in row or "src" in row or (str(row["answer_index"]), row.get("answer")) in pairs


def _listed_answers(column: str) -> Layout:
    parts = {"answers": lambda row: _list_in_cell(row[column])}
    return Layout({"question", column}, parts, lambda row: row.keys().isdisjoint(USUAL_NAMES["answers"]))


def _is_squad(row: Row) -> bool:
    return all(isinstance(span, dict) and "text" in map(column_key, span) for span in _listed(row["answers"] or None))


def _span_texts(row: Row) -> list[Any]:
    """SQuAD's own files have an object for each span; the Hub's have one object of lists."""
    return [text for span in _listed(row["answers"]) for text in _listed(_lookup(span, "text"))]


# The first that fits a row reads it. NQ-open and ARC need no entry: their columns have the usual names.
LAYOUTS = {
    "svamp": Layout({"body", "question", "equation"}, {"question": _story}, format="number"),
    "webquestions": Layout({"qtext"}, {"question": lambda row: row["qtext"]}),
    "simpleqa": Layout({"problem", "metadata"}, {"question": lambda row: row["problem"]}, grader="model"),
    "simpleqa_bare": Layout({"problem"}, {"question": lambda row: row["problem"]}, lambda row: "question" not in row),
    "ragas": Layout(
        {"user_input", "reference"},
        {"question": lambda row: row["user_input"], "answers": lambda row: row["reference"]},
        lambda row: row.keys().isdisjoint(["question", "messages", *USUAL_NAMES["answers"]]),
    ),
    "ragas_bare": Layout(
        {"user_input"},
        {"question": lambda row: row["user_input"]},
        lambda row: row.keys().isdisjoint(["question", "messages"]),
    ),
    "hotpotqa": Layout({"question", "context"}, {"context": _passages}, _passages),
    "mmlu_pro": Layout(
        {"question", "options", "answer_index"},
        {
            "choices": lambda row: _lettered(_list_in_cell(row["options"])),
            "answers": lambda row: _letter_at(row["answer_index"], _list_in_cell(row["options"])) or row.get("answer"),
        },
        _is_mmlu_pro,
        fewest_choices=1,
    ),
    "squad": Layout({"question", "answers"}, {"answers": _span_texts}, _is_squad),
    "popqa": _listed_answers("possible_answers"),
    "popqa_in_words": _listed_answers("possible answers"),
    "mmlu_columns": Layout({"question", "a", "b"}, {"choices": _lettered_columns}),
    "mmlu": Layout(
        {"question", "choices", "answer"},
        {
            "choices": lambda row: _lettered(row["choices"]),
            "answers": lambda row: _letter_at(row["answer"], row["choices"]),
        },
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
    "usual": Layout(set(), {}),
}


def rows_within(record: Record) -> Iterator[Record]:
    """Yield a record, or each question of one of SQuAD's articles or paragraphs, with its passage."""
    row = record.values
    inner = "paragraphs" if "paragraphs" in row else "qas"
    if "question" in row or not isinstance(row.get(inner), list):
        yield record
        return
    for number, item in enumerate(row[inner], 1):
        part = keyed(f"{record.where}, {'question' if inner == 'qas' else 'paragraph'} {number}", item)
        yield from rows_within(Record(part.where, {"context": row.get("context"), **part.values}))


def _headerless_columns(cells: list[Any]) -> list[str] | None:
    """Name the columns of the two known tables that have no header: MMLU's, and the open-domain topics files."""
    texts = [str(cell).strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) == 6 and texts[5] in ("A", "B", "C", "D"):
        return ["question", "a", "b", "c", "d", "answer"]
    if len(texts) == 2 and texts[1].startswith(("['", '["')) and texts[1].endswith("]"):
        return ["question", "answers"]
    return None


class RowReader:
    """Reads the rows of one set. `unseen` holds the named columns that no row has had so far."""

    def __init__(self, question_set: QuestionSet) -> None:
        self.set = question_set
        self.named = {part: list(map(column_key, _listed(names))) for part, names in question_set.columns if names}
        self.unread = {part for part, names in question_set.columns if names is False}
        self.unseen = {name for names in self.named.values() for name in names}
        self.plan = lru_cache(maxsize=1)(self._plan)  # rows of a file nearly always share their columns
        others = self.unseen.union(*USUAL_NAMES.values(), *RARER_NAMES.values())
        main = self.named.get("question") or self.named.get("messages") or _QUESTION_COLUMNS
        cure = f"{_CURE} in a header row, or {_NAME_IT}"
        if "question" in self.named:
            cure = f"it needs the column {shown(main[0])} of columns.question"
        self.wanted = ColumnSpec(main, others, cure, _headerless_columns, line="question")

    def question(self, record: Record) -> Question:
        row = record.values
        columns, layouts = self.plan(tuple(row))
        layout = next(layout for layout in layouts if layout.fits(row))
        parts = {part: row[name] for part, name in columns.items()}
        parts |= {part: self._named_value(part, row) for part in self.named}
        parts |= {part: get(row) for part, get in layout.parts.items() if part not in self.unread}
        chat = self._chat(parts)
        if "question" not in parts:
            raise ColumnError(f"there is no question among the columns {shown(list(row))}; {_CURE}", _NAME_IT)
        if record.from_cells:
            parts |= {part: _list_in_cell(parts[part]) for part in ("answers", "context", "choices") if part in parts}
        elif self.named.get("answers", [""])[0].endswith("s"):  # a list that an export left as text
            parts["answers"] = _list_in_cell(parts["answers"])
        if not (text := text_of(parts["question"], "question")):
            name = self.named.get("question", ["question"])[0]
            raise UserError(f"there is nothing under {shown(name)} in {shown(row)}; fill it in, or remove the row")
        answers = _texts_of(parts.get("answers"), "answers")
        choices, answers = _options_of(parts.get("choices"), answers, layout.fewest_choices)
        if self.set.format == "choice" and not choices:
            raise UserError("format is choice but there are no choices; name their columns with columns.choices")
        split = text_of(parts.get("split"), "split").casefold() if self.set.use == "auto" else ""
        if split not in _SPLITS:
            raise UserError(f"the split {shown(split)} is unknown; write train, dev or test, or leave it empty")
        return Question(
            question=text,
            answers=tuple(answers),
            context=_context_of(parts["context"]) if "context" in parts else "",
            choices=tuple(choices),
            id=text_of(parts.get("id"), "id") or None,
            format=self.set.format or layout.format or ("choice" if choices else "short"),
            set=self.set.name,
            split=_SPLITS[split],
            grader=self.set.grader or layout.grader,
            system=chat.system if chat else "",
            history=chat.history if chat else (),
        )

    def _plan(self, present: tuple[str, ...]) -> tuple[dict[str, str], list[Layout]]:
        """Return the column of each part that has a usual name, and the layouts that could apply."""
        columns, free = {}, set(present).difference(*self.named.values())
        for part, usual in USUAL_NAMES.items():
            names = [one for one in usual if one in free] or [one for one in RARER_NAMES.get(part, ()) if one in free]
            if names and part not in self.named and part not in self.unread:
                if len(names) > 1 and part != "id":
                    raise ColumnError(f"{shown(names)} could each be the {part}; keep one", f"set columns.{part}")
                columns[part] = names[0]
        # A layout gives way where the user names a column for what it would read.
        unnamed = [layout for layout in LAYOUTS.values() if self.named.keys().isdisjoint(layout.parts)]
        return columns, [layout for layout in unnamed if layout.needs.issubset(present)]

    def _named_value(self, part: str, row: Row) -> Any:
        values = []
        for name in self.named[part]:
            if (value := _lookup(row, name)) is not _ABSENT:
                self.unseen.discard(name)
            values.append(None if value is _ABSENT else value)
        return values[0] if len(values) == 1 else [item for value in values for item in _listed(value)]

    def _chat(self, parts: Row) -> Question | None:
        """Read a row's chat. Without a column of questions, the chat gives the question, and its reply the answer."""
        system = text_of(parts.get("system"), "system")
        opening = [{"role": "system", "content": system}] if system else []
        if "messages" in parts and parts.get("question") in (None, ""):
            messages = messages_in(parts["messages"])
            chat, reply = read_chat(opening + messages if isinstance(messages, list) else messages)
            parts["question"] = chat.question
            if not _texts_of(parts.get("answers"), "answers"):
                parts["answers"] = [reply]
            return chat
        try:
            history = messages_in(parts.get("history")) or []
            if not isinstance(history, list):
                if "history" in self.named or isinstance(history, dict):
                    raise UserError(f"{shown(history)} is no list of turns; give a list of messages")
                if "history" not in self.unread:
                    log.warning("%s: the column history holds no list of turns, and is not read", self.set.source)
                self.unread.add("history")
                history = []
            if not opening and not history:
                return None
            chat, _ = read_chat([*opening, *history, {"role": "user", "content": "?"}])
            if chat.question != "?":
                raise UserError("the last turn is the user's; end it with the assistant's reply")
        except UserError as error:
            raise ColumnError(f"in the history, {error}", "leave it unread, with columns.history false") from None
        return chat


def _lookup(value: Any, name: str) -> Any:
    """Return a column, or follow a dotted name into objects and lists of objects."""
    if isinstance(value, list):
        found = [item for item in (_lookup(item, name) for item in value) if item is not _ABSENT]
        return found or _ABSENT
    if not isinstance(value, dict):
        return _ABSENT
    inner = {column_key(key): item for key, item in value.items()}
    outer, _, rest = name.partition(".")
    return inner[name] if name in inner else _lookup(inner.get(outer), rest) if rest else _ABSENT
