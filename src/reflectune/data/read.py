"""Read a recipe's questions from files or the Hub, and split them so that no text is in two splits."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from reflectune.common import UserError, first_line
from reflectune.data.layouts import (
    LAYOUTS,
    QUESTION_COLUMNS,
    USUAL_NAMES,
    Layout,
    Row,
    headerless_columns,
    list_in_cell,
    options_of,
    rows_within,
    split_of,
    text_of,
    texts_of,
)
from reflectune.data.question import Question, Split, messages_in, read_chat
from reflectune.data.records import READERS, has_blocks, keyed, read_blocks, read_records
from reflectune.data.tables import ColumnSpec
from reflectune.data.text import RECORD_CHARS, Record, column_key, shown, too_long
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import QuestionSet, QuestionsSettings, Use

log = logging.getLogger(__name__)

QUICKSTART = Path(__file__).parent / "builtin" / "quickstart.jsonl"
_NOT_DATA = re.compile(r"(readme|licen[cs]e).*|dataset_(info|infos|dict)\.json|state\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Preset:
    """A benchmark on the Hub, with the labelled splits to train and to evaluate on."""

    hub_id: str
    config: str | None
    train: str | None
    evaluation: str
    format: AnswerFormat = "short"
    grader: str | None = None


PRESETS = {
    "natural_questions": Preset("google-research-datasets/nq_open", None, "train", "validation"),
    "triviaqa": Preset("mandarjoshi/trivia_qa", "rc.nocontext", "train", "validation"),  # test has no answers
    "simpleqa": Preset("basicv8vc/SimpleQA", None, None, "test", grader="model"),
    "mmlu": Preset("cais/mmlu", "all", None, "test", "choice"),  # auxiliary_train is other benchmarks, ARC among them
    "hotpotqa": Preset("hotpotqa/hotpot_qa", "distractor", "train", "validation"),
    "gsm8k": Preset("openai/gsm8k", "main", "train", "test", "number"),
    "svamp": Preset("ChilleD/SVAMP", None, "train", "test", "number"),
    "strategyqa": Preset("ChilleD/StrategyQA", None, "train", "test", "yes_no"),
    "webquestions": Preset("stanfordnlp/web_questions", None, "train", "test"),
    "arc_easy": Preset("allenai/ai2_arc", "ARC-Easy", "train", "test", "choice"),
    "arc_challenge": Preset("allenai/ai2_arc", "ARC-Challenge", "train", "test", "choice"),
}
_OTHER_NAMES = {"nq": "natural_questions", "nqopen": "natural_questions", "arc": "arc_easy"}


def preset_of(source: str) -> Preset | None:
    """Find a preset by its Hub id, or by its name in any case and with or without `_` and `-`."""
    plain = re.sub(r"[-_ ]", "", source.casefold())
    for name, preset in PRESETS.items():
        if plain == name.replace("_", "") or _OTHER_NAMES.get(plain) == name or source == preset.hub_id:
            return preset
    return None


def expanded(source: str) -> str:
    """Expand `~` and `${NAME}`."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise UserError(f"the source {source} needs the environment variable {match[1]}; set it")
        return os.environ[match[1]]

    return os.path.expanduser(re.sub(r"\$\{(\w+)\}", value, source))  # noqa: PTH111  Path would drop a leading ./


def source_records(question_set: QuestionSet, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield every row of a source. A preset's name wins over a folder of that name, which `./name` reaches."""
    source = expanded(question_set.source)
    preset = preset_of(source)
    if (paths := source_files(question_set)) is None:
        yield from _hub_records(question_set, preset.hub_id if preset else source, preset)
        return
    if question_set.config or question_set.split:
        raise UserError(f"{source}: config and split are for Hub datasets; for a file, say what it is for with use")
    for path in paths:
        yield from read_blocks(path) if has_blocks(path) else read_records(path, wanted)


def source_files(question_set: QuestionSet) -> list[Path] | None:
    """Return the files that a set is read from, or None for a set on the Hub."""
    source = expanded(question_set.source)
    if preset_of(source) or _is_hub_id(source):
        return None
    is_built_in = source == "quickstart" or (source in ("demo", "drills") and not Path(source).exists())
    return [QUICKSTART.with_stem(source)] if is_built_in else _files(source)


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    shaped = re.fullmatch(r"\w[\w.-]{0,95}/[\w.-]{1,96}", source) and path.suffix.lower() not in READERS
    return bool(shaped) and not path.exists()


def _files(source: str) -> list[Path]:
    if os.path.isfile(source):  # noqa: PTH113  Path raises where a name is too long
        return [Path(source)]
    pattern = f"{glob.escape(source)}/**" if os.path.isdir(source) else source  # noqa: PTH112
    paths = []
    for path in sorted(map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207  Path takes no absolute pattern
        if path.is_file() and not _NOT_DATA.fullmatch(path.name) and not path.name.startswith("~$"):
            if path.suffix.lower() in READERS or _is_trivia(path):
                paths.append(path)
            else:
                log.warning("%s is no kind of file that holds questions, and is not read", path)
    if not paths:
        raise UserError(
            f"found no question file at {source}; give the path of one, a Hub id, "
            f"quickstart, demo, drills, or a preset: {', '.join(PRESETS)}"
        )
    return paths


def _is_trivia(path: Path) -> bool:
    try:
        return has_blocks(path)
    except UserError:  # a folder may hold anything
        return False


def _hub_records(question_set: QuestionSet, hub_id: str, preset: Preset | None) -> Iterator[Record]:
    config, split = question_set.config or (preset.config if preset else None), question_set.split
    if preset and not split:
        if question_set.use == "train" and not preset.train:
            raise UserError(f"{hub_id} has no training split; set use to auto, or name a split to train on")
        split = preset.train if question_set.use in ("auto", "train") and preset.train else preset.evaluation

    import datasets

    try:
        rows = datasets.load_dataset(hub_id, config, split=split)
    except Exception as error:  # the network, the Hub and each file format have errors of their own
        raise UserError(
            f"{hub_id} is no file here, and cannot be loaded from the Hub ({first_line(error)}); "
            "check the name, config and split, or give a file"
        ) from None
    if split is None:
        if len(rows) > 1 and not ("train" in rows and question_set.use in ("auto", "train")):
            raise UserError(f"{hub_id} has the splits {', '.join(rows)}; name one with split")
        split = "train" if "train" in rows else next(iter(rows))
        rows = rows[split]
    log.info("reading the %s split of %s", split, hub_id)
    # A class label arrives as an index, -1 for none. MMLU's layout reads its own.
    labels = {name: kind.names for name, kind in rows.features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, row in enumerate(rows, 1):
        for name, names in labels.items():
            if row[name] is None or row[name] < 0:
                row[name] = None
            elif names != list("ABCD") or "choices" not in row:
                row[name] = names[row[name]]
        yield keyed(Record(f"{hub_id}, {split} row {number}", row))


Getters = dict[str, Callable[[Row], Any]]
_ABSENT = object()
_USUAL = Layout(set())
_CURE = "call the column of questions `question` in a header row, or name it with columns.question"


def read_questions(question_set: QuestionSet, *, graded: bool = True) -> Iterator[Question]:
    """Yield a question for every row, in the source's order. Repeats, splits and limits are for `load_questions`.

    Questions without answers get a warning only if they are to be `graded`.
    """
    reader = RowReader(question_set)
    count = unanswered = 0
    example = None
    for record in chain.from_iterable(map(rows_within, source_records(question_set, reader.wanted))):
        try:
            question = reader.question(record)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        texts = (question.question, question.context, question.system, *question.answers, *question.choices)
        texts += tuple(text for _, text in question.history)
        if sum(map(len, texts)) > RECORD_CHARS:  # Parquet, Arrow and xlsx are read with no limit of their own
            raise too_long(record.where)
        count += 1
        if not question.answers:
            unanswered += 1
            example = example or record
        yield question
    if not count:
        raise UserError(f"{question_set.source} holds no questions; add some, or give another source")
    if reader.unseen:
        raise UserError(f"{question_set.source} has no column {shown(min(reader.unseen))}; correct it in columns")
    if example and graded:
        log.warning(
            "%d of %d questions have no answer and cannot be graded. The first is at %s, with the columns %s; "
            "if one of them holds the answers, name it with columns.answers",
            *(unanswered, count, example.where, shown(list(example.values))),
        )


def as_json(question: Question) -> dict[str, Any]:
    """Return a question as `reflectune questions` prints it: the text and answers always, the rest where present."""
    rest = {name: getattr(question, name) for name in ("context", "choices", "id", "format", "set", "split", "grader")}
    rest |= {"system": question.system, "history": [{"role": role, "content": text} for role, text in question.history]}
    present = {name: list(value) if name == "choices" else value for name, value in rest.items() if value}
    return {"question": question.question, "answers": list(question.answers), **present}


class RowReader:
    """Finds each part of a question where the user names it, else where a layout has it, else by its usual name."""

    def __init__(self, question_set: QuestionSet) -> None:
        self.set = question_set
        self.preset = preset_of(expanded(question_set.source))
        self.named = {
            part: [column_key(name) for name in ([names] if isinstance(names, str) else names)]
            for part, names in question_set.columns
            if names
        }
        self.unread = {part for part, names in question_set.columns if names is False}
        self.unseen = {name for names in self.named.values() for name in names}
        self.plans: dict[tuple[str, ...], tuple[Getters, list[Layout]]] = {}
        others = {*self.unseen, *(name for names in USUAL_NAMES.values() for name in names)}
        main = self.named.get("question") or self.named.get("messages") or (*QUESTION_COLUMNS, *USUAL_NAMES["messages"])
        cure = f"it needs the column {shown(main[0])} of columns.question" if "question" in self.named else _CURE
        self.wanted = ColumnSpec(main, others, cure, headerless_columns, line="question")

    def question(self, record: Record) -> Question:
        row = record.values
        columns = tuple(row)
        if columns not in self.plans:
            self.plans = {columns: self._plan(row)}  # rows of a file nearly always share their columns
        getters, layouts = self.plans[columns]
        layout = next((layout for layout in layouts if layout.fits(row)), _USUAL)
        parts = {part: get(row) for part, get in {**getters, **layout.parts}.items()}
        chat = self._chat(parts) if "messages" in parts or "system" in parts or "history" in parts else None
        if "question" not in parts:
            raise UserError(f"none of the columns {shown(list(row))} is known to hold the question; {_CURE}")
        if (
            self.named.get("answers", [""])[0].endswith("s") and "answers" in parts
        ):  # a list that an export left as text
            parts["answers"] = list_in_cell(parts["answers"])
        if record.from_cells:
            parts |= {part: list_in_cell(parts[part]) for part in ("answers", "context", "choices") if part in parts}
        text = text_of(parts["question"], "question")
        if not text:
            name = self.named.get("question", ["question"])[0]
            raise UserError(f"there is nothing under {shown(name)} in {shown(row)}; fill it in, or remove the row")
        choices: list[str] = []
        answers = texts_of(parts.get("answers"), "answers")
        if "choices" in parts:
            choices, answers = options_of(parts["choices"], answers, layout.fewest_choices)
        if self.set.format == "choice" and not choices:
            raise UserError("format is choice but there are no choices; name their columns with columns.choices")
        known = self.preset or layout
        return Question(
            question=text,
            answers=tuple(answers),
            context="\n\n".join(texts_of(parts["context"], "context")) if "context" in parts else "",
            choices=tuple(choices),
            id=text_of(parts.get("id"), "id") or None,
            format=self.set.format or known.format or ("choice" if choices else "short"),
            set=self.set.name,
            split=split_of(parts["split"]) if "split" in parts and self.set.use == "auto" else None,
            grader=self.set.grader or known.grader,
            system=chat.system if chat else "",
            history=chat.history if chat else (),
        )

    def _chat(self, parts: dict[str, Any]) -> Question | None:
        """Read a row's chat. Without a column of questions, the chat gives the question, and its reply the answer."""
        system = text_of(parts.get("system"), "system")
        opening = [{"role": "system", "content": system}] if system else []
        if "messages" in parts and parts.get("question") is None:
            messages = messages_in(parts["messages"])
            chat, reply = read_chat(opening + messages if isinstance(messages, list) else messages)
            parts["question"] = chat.question
            if not texts_of(parts.get("answers"), "answers"):
                parts["answers"] = [reply]
            return chat
        try:
            return self._with_history(opening, messages_in(parts.get("history")) or [])
        except UserError as error:
            raise UserError(f"in the history, {error} (or leave it unread, with columns.history false)") from None

    def _with_history(self, opening: list[dict[str, str]], history: Any) -> Question | None:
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
        return chat

    def _plan(self, row: Row) -> tuple[Getters, list[Layout]]:
        """Work out, once for rows with these columns, how to get each part and which layouts could apply."""
        getters: Getters = {part: partial(self._named_value, part) for part in self.named}
        taken = {name for names in self.named.values() for name in names}
        for part, usual in USUAL_NAMES.items():
            names = [name for name in usual if name in row and name not in taken]
            if part not in getters and part not in self.unread and names:
                if len(names) > 1 and part != "id":
                    raise UserError(
                        f"the columns {shown(names)} could each be the {part}; name one with columns.{part}"
                    )
                getters[part] = itemgetter(names[0])
        # A layout gives way where the user names a column for what it would read.
        return getters, [
            layout
            for layout in LAYOUTS.values()
            if layout.needs <= row.keys() and not layout.parts.keys() & self.named.keys()
        ]

    def _named_value(self, part: str, row: Row) -> Any:
        values = []
        for name in self.named[part]:
            value = _lookup(row, name)
            if value is not _ABSENT:
                self.unseen.discard(name)
            values.append(None if value is _ABSENT else value)
        if len(values) == 1:
            return values[0]
        return [item for value in values for item in (value if isinstance(value, list) else [value])]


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


_RANK: dict[Split, int] = {"train": 0, "dev": 1, "test": 2}  # a text that two splits claim goes to the higher


@dataclass
class QuestionPool:
    """A run's questions, and how many rows were left out before any limit was applied."""

    train: list[Question] = field(default_factory=list)
    dev: list[Question] = field(default_factory=list)
    test: list[Question] = field(default_factory=list)
    repeats: int = 0  # rows with the text, context and choices of another one
    overlap: int = 0  # rows whose text a higher split holds


def load_questions(settings: QuestionsSettings) -> QuestionPool:
    """Read and split every set. Limits come last, so that raising one never moves or removes a question.

    Each set's questions are in the order of their keys, so the order of a file's rows changes nothing.
    """
    sets = settings.all_sets
    claims: list[list[tuple[Question, Split]]] = []
    owner: dict[str, Split] = {}
    for question_set in sets:
        claims.append([])
        for question in read_questions(question_set):
            split = question.split or _split_of(question, question_set.use, settings)
            claims[-1].append((question, split))
            if _RANK[split] >= _RANK[owner.get(question.text_key, "train")]:
                owner[question.text_key] = split

    pool = QuestionPool()
    seen: set[str] = set()
    for question_set in sets:
        kept: dict[str, Question] = {}
        rows = claims.pop(0)
        for question, split in rows:
            if owner[question.text_key] != split:
                pool.overlap += 1
            elif question.key in kept:
                pool.repeats += 1
                kept[question.key] = min(kept[question.key], question, key=_preference)
            elif question.key in seen:
                pool.repeats += 1
            else:
                kept[question.key] = question
        del rows
        seen.update(kept)
        if not kept:
            raise UserError(f"every question of the set {question_set.name!r} is in another set too; remove one")
        # `key` is another hash than `text_key`, so the lowest keys favour no split.
        for key in sorted(kept)[question_set.skip :][: question_set.limit or settings.limit]:
            question = kept.pop(key)  # each row is let go as its copy is made, which halves the memory for a large set
            split = owner[question.text_key]
            getattr(pool, split).append(replace(question, split=split))
    log.info(
        "questions: %d train, %d dev, %d test; left out %d repeats and %d that overlap with evaluation",
        *(len(pool.train), len(pool.dev), len(pool.test), pool.repeats, pool.overlap),
    )
    return pool


def _split_of(question: Question, use: Use, settings: QuestionsSettings) -> Split:
    if use != "auto" and use != "eval":
        return use
    position = int(question.text_key, 16) / 16 ** len(question.text_key)
    evaluated = settings.test_share + settings.dev_share
    if use == "eval":
        return "test" if position < (settings.test_share / evaluated if evaluated else 0.5) else "dev"
    return "test" if position < settings.test_share else "dev" if position < evaluated else "train"


def _preference(question: Question) -> tuple[object, ...]:
    """Choose among repeats by content and not by place: the row with the most accepted answers."""
    return -len(question.answers), question.answers, question.id or "", question.format, question.grader or ""
