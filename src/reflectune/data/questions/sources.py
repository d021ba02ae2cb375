"""What a set's `source` stands for: files on disk, a benchmark by name, or another dataset on the Hub."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from reflectune.data.files.records import READERS, keyed, read_records
from reflectune.data.files.tables import ColumnSpec
from reflectune.data.files.text import Record
from reflectune.data.files.trivia_blocks import has_blocks, read_blocks
from reflectune.errors import UserError, first_line
from reflectune.settings.formats import AnswerFormat
from reflectune.settings.questions import QuestionSet

logger = logging.getLogger(__name__)

QUICKSTART = Path(__file__).parent.parent / "builtin" / "quickstart.jsonl"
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
                logger.warning("%s is no kind of file that holds questions, and is not read", path)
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
    logger.info("reading the %s split of %s", split, hub_id)
    # A class label arrives as an index, -1 for none. MMLU's layout reads its own.
    labels = {name: kind.names for name, kind in rows.features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, row in enumerate(rows, 1):
        for name, names in labels.items():
            if row[name] is None or row[name] < 0:
                row[name] = None
            elif names != list("ABCD") or "choices" not in row:
                row[name] = names[row[name]]
        yield keyed(Record(f"{hub_id}, {split} row {number}", row))
