"""Read a recipe's questions from files or the Hub, and split them so that no text is in two splits."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from reflectune.common import UserError, first_line
from reflectune.data.layouts import ColumnError, RowReader, rows_within
from reflectune.data.question import Question, Split
from reflectune.data.records import READERS, has_blocks, keyed, read_blocks, read_records
from reflectune.data.text import RECORD_CHARS, Record, located, shown, too_long
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import QuestionSet, QuestionsSettings, Use

log = logging.getLogger(__name__)

QUICKSTART = Path(__file__).parent / "builtin" / "quickstart.jsonl"
_NOT_DATA = re.compile(r"(readme|licen[cs]e).*|dataset_(info|infos|dict)\.json|state\.json", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/[\w.-]{1,96}")
_RANK: dict[Split, int] = {"train": 0, "dev": 1, "test": 2}  # a text that two splits claim goes to the higher


class Preset(NamedTuple):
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


def read_questions(question_set: QuestionSet, *, graded: bool = True) -> Iterator[Question]:
    """Yield a question for every row, in the source's order. Repeats, splits and limits are for `load_questions`.

    Questions without answers get a warning only if they are to be `graded`.
    """
    source = _expanded(question_set.source)
    if preset := _preset_of(source):  # its name wins over a folder's, which `./name` reaches
        usual = {"format": question_set.format or preset.format, "grader": question_set.grader or preset.grader}
        question_set = question_set.model_copy(update=usual)
    reader = RowReader(question_set)
    named = Path(source)
    if preset or (_HUB_ID.fullmatch(source) and named.suffix.lower() not in READERS and not named.exists()):
        sources = [_hub_records(question_set, preset.hub_id if preset else source, preset)]
    elif question_set.config or question_set.split:
        raise UserError(f"{source}: config and split are for Hub datasets; for a file, say what it is for with use")
    else:
        sources = [read_blocks(one) if has_blocks(one) else read_records(one, reader.wanted) for one in _files(source)]
    count = unanswered = 0
    example = None
    for record in chain.from_iterable(map(rows_within, chain(*sources))):
        try:
            with located(record.where):
                question = reader.question(record)
        except ColumnError as error:
            raise UserError(f"{error}, or {error.option}") from None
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


def _expanded(source: str) -> str:
    """Expand `~` and `${NAME}`."""
    if unset := [name for name in re.findall(r"\$\{(\w+)\}", source) if not os.environ.get(name)]:
        raise UserError(f"the source {source} needs the environment variable {unset[0]}; set it")
    source = re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], source)
    return os.path.expanduser(source)  # noqa: PTH111  Path would drop a leading ./


def _preset_of(source: str) -> Preset | None:
    """Find a preset by its Hub id, or by its name in any case and with or without `_` and `-`."""
    plain = re.sub(r"[-_ ]", "", source.casefold())
    for name, preset in PRESETS.items():
        if plain == name.replace("_", "") or _OTHER_NAMES.get(plain) == name or source == preset.hub_id:
            return preset
    return None


def _files(source: str) -> list[Path]:
    if source == "quickstart" or (source in ("demo", "drills", "sums") and not Path(source).exists()):
        return [QUICKSTART.with_stem(source)]
    if os.path.isfile(source):  # noqa: PTH113  Path raises where a name is too long
        return [Path(source)]
    pattern = f"{glob.escape(source)}/**" if os.path.isdir(source) else source  # noqa: PTH112
    paths = []
    for path in sorted(map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207  Path takes no absolute pattern
        if path.is_file() and not _NOT_DATA.fullmatch(path.name) and not path.name.startswith("~$"):
            with suppress(UserError):  # a folder may hold anything, text or not
                if path.suffix.lower() in READERS or has_blocks(path):
                    paths.append(path)
                    continue
            log.warning("%s is no kind of file that holds questions, and is not read", path)
    if not paths:
        raise UserError(
            f"found no question file at {source}; give the path of one, a Hub id, "
            f"quickstart, demo, drills, sums, or a preset: {', '.join(PRESETS)}"
        )
    return paths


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
        yield keyed(f"{hub_id}, {split} row {number}", row)


def as_json(question: Question) -> dict[str, Any]:
    """Return a question as `reflectune questions` prints it: the text and answers always, the rest where present."""
    rest = {name: getattr(question, name) for name in ("context", "choices", "id", "format", "set", "split", "grader")}
    rest |= {"system": question.system, "history": [{"role": role, "content": text} for role, text in question.history]}
    present = {name: list(value) if name == "choices" else value for name, value in rest.items() if value}
    return {"question": question.question, "answers": list(question.answers), **present}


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
            elif question.key in seen:
                pool.repeats += 1
            elif kept.setdefault(question.key, question) is not question:
                pool.repeats += 1
                kept[question.key] = min(kept[question.key], question, key=_preference)
        del rows
        seen.update(kept)
        if not kept:
            raise UserError(f"every question of the set {question_set.name!r} is in another set too; remove one")
        if len(kept) <= question_set.skip:
            raise UserError(f"the set {question_set.name!r} has {len(kept)} questions, and skip leaves none; lower it")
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
