"""A sweep at a glance, for the page and the terminal: short tables, three examples, and the commands to run next."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from reflectune.console import is_verbose, printable
from reflectune.report import tables
from reflectune.report.conclusion import Conclusion, conclude, rule_of, shuffled_controls, training_of
from reflectune.report.tables import TextTable, checkpoint_in_focus, fitted_name, leading_confidence, subject_of
from reflectune.store.manifest import read_manifest
from reflectune.store.records import Outcome, QuestionResult, Results, last_sweep, read_question_results, read_results
from reflectune.summaries.shares import Share, format_percent, with_whole_percents

LINES, COLUMNS = 40, 100  # of the screen that ends a run
PAPERS_JUDGE = "Qwen/Qwen2.5-7B-Instruct"
_TONES = {"ship": "green", "style": "red", "collapsed": "red", "control": "red"}
_EXAMPLES_AT = (0.1, 0.5, 0.9)  # of the questions, from those that the model is surest of to the least sure
_MOST_CONFIDENCES, _MOST_TRAINERS = 7, 3
_QUESTION = "Who wrote Dracula?"
_TRAINING = "[sample,summarize,sft,sweep,report]"
_OF_A_SWEEP = re.compile(r"questions\..*|judge\.(model|revision)|sweep\.(columns|splits|target|judge_limit|chosen)")

Bars = list[tuple[str, int]]  # answers with their whole percents, where 0 stands for under 1


def overview_tables(results: Results) -> list[TextTable]:
    """Return the base, each trainer, the controls to beat and the teacher: by their summaries, and by confidence.

    A sweep of confidences alone gets a row for each of those instead.
    """
    focus = checkpoint_in_focus(results)
    last = {training_of(one.name): one.name for one in results.systems if one.kind in ("checkpoint", "seeds")}
    last[training_of(focus)] = focus
    trained = [name for (variant, _), name in last.items() if variant == training_of(focus)[0]][-_MOST_TRAINERS:]
    models = list(dict.fromkeys(["base", *trained, focus, subject_of(results)]))
    at_zero = {"greedy", "hedged_greedy"}
    metrics = ["skill", "skill_readable", *(f"{kind}_gain" for kind in results.kinds[:1]), "runner_up_named"]
    if results.teacher != "exact" and results.figure("hedged_greedy", "worth_samples"):  # what one pass saves
        metrics.insert(2, "worth_samples")
        at_zero.remove("hedged_greedy")
    controls = [name for name in rule_of(results)[1] if name not in (*at_zero, *models)]
    title = "Do the summaries describe the model's answers?"
    summaries = tables.summary_table(results, title, metrics, [*models, *controls, results.teacher])
    title = "Does confidence tell right answers from wrong?"
    if summaries.rows:
        shown = [summaries, tables.signal_table(results, title, models)]
        summaries.header[0] = tables.counted(results)
    else:
        every = tables.confidence_table(results, title)
        rows = [row[:4] for row in every.rows[:_MOST_CONFIDENCES]]
        note = "\n".join(tables.METRICS[metric].definition for metric in ("auroc", "ece"))
        shown = [TextTable(title, [tables.counted(results), *every.header[1:4]], rows, note)]
    accuracy = tables.summary_table(results, "How often is it right?", ["accuracy"], models)
    return [table for table in shown if table.rows] or [accuracy]


@dataclass(frozen=True)
class Example:
    """A question, how often the base model gives which answer, and what the checkpoint in focus said."""

    question: str
    answers: Bars
    rest: Bars
    said: str | None


def examples(results: Results, questions: Sequence[QuestionResult], focus: str) -> list[Example]:
    """Pick three questions by how sure the base model is, and never by how well the checkpoint did."""

    def sureness(question: QuestionResult) -> float:
        if question.sampled:
            return max(share.percent for share in question.sampled)
        return confidence_of(question.outcomes.get("base", Outcome()), method) or 0

    method, shown = leading_confidence(results), []
    reported = sorted((one for one in questions if one.split == results.split), key=sureness, reverse=True)
    for index in dict.fromkeys(int(place * len(reported)) for place in _EXAMPLES_AT if reported):
        question = reported[index]
        outcome, said = question.outcomes.get(focus, Outcome()), None
        if outcome.summary:
            said = with_whole_percents(outcome.summary.text) or "(nothing)"
        elif outcome.answer is not None:
            grade = {True: "right", False: "wrong", None: "not graded"}[outcome.correct]
            if (confidence := confidence_of(outcome, method)) is not None:
                grade += f", confidence {format_percent(100 * confidence)}"
            said = f"{outcome.answer} ({grade})"
        # Where no answer is likely enough to be listed, those that the summary names are still there to compare with.
        named = [Share(answer, true) for answer, _, true in named_answers(question, outcome) if true is not None]
        shown.append(Example(question.question, *answer_bars(question.sampled or named, question.cut_off), said))
    return shown


def named_answers(question: QuestionResult, outcome: Outcome) -> list[tuple[str, float, float | None]]:
    """Return each answer that a summary names, with its stated and its true percent. Earlier results hold few."""
    stated = (outcome.summary and outcome.summary.stated) or []
    known = {share.answer: share.percent for share in question.sampled}
    if stated and outcome.check and outcome.check.sampled_top is not None:
        known.setdefault(max(stated, key=lambda share: share.percent).answer, 100 * outcome.check.sampled_top)
    true: list[float | None] = [*outcome.true_percents] or [known.get(share.answer) for share in stated]
    return [(share.answer, share.percent, one) for share, one in zip(stated, true, strict=True)]


def answer_bars(shares: Sequence[Share], cut_off: float | None) -> tuple[Bars, Bars]:
    """Return the answers, and then what is left. Together they are 100, as whole numbers too."""
    if not shares and not cut_off:
        return [], []
    percents = [*(share.percent for share in shares), 100 * (cut_off or 0)]
    whole = [round(percent) if percent >= 1 else 0 for percent in percents]
    other = max(0, 100 - sum(whole)) if sum(percents) < 99.5 else 0
    while excess := sum(whole) + other - 100:  # with no rest to take it, the worst rounded number gives way
        step = 1 if excess > 0 else -1
        whole[max(range(len(whole)), key=lambda index: step * (whole[index] - percents[index]))] -= step
    rest = [("other or cut off" if cut_off is None else "other answers", other), ("cut off", whole.pop())]
    return [(share.answer, one) for share, one in zip(shares, whole, strict=True)], [one for one in rest if one[1]]


def confidence_of(outcome: Outcome, method: str | None) -> float | None:
    """Return an answer's confidence, calibrated where the sweep fitted a map."""
    fitted = outcome.confidence.get(fitted_name(method or "eagle"))
    return outcome.confidence.get(method or "eagle") if fitted is None else fitted


def warnings_in_order(results: Results) -> tuple[list[str], list[str]]:
    """Return what was skipped and the warnings about the checkpoint in focus or the run, and then those of others."""
    focus = checkpoint_in_focus(results)
    models = {one.name for one in results.systems if one.kind in ("base", "checkpoint")}
    own = [f"Skipped {name}: {cause}" for name, cause in results.skipped.items()]
    general, others = list[str](), list[str]()
    for warning in results.warnings:
        text = warning.replace("the base model", "")
        named = {name for name in models if re.search(rf"(?<!\S){re.escape(name)}(?=[,.;:]?(\s|$))", text)}
        (own if focus in named else others if named else general).append(warning)
    return own + general, others


@dataclass(frozen=True)
class Step:
    """A command, as the words after `reflectune`, and what it is for."""

    purpose: str
    words: tuple[str | Path, ...]

    def typed_in(self, here: Path, *, relative: bool = False) -> list[str]:
        """Return the words for a shell in `here`. A path outside it is absolute, unless it must be `relative`."""
        words = []
        for word in self.words:
            if isinstance(word, Path) and (relative or word.absolute().is_relative_to(here)):
                word = os.path.relpath(word, here)
                word = f"./{word}" if word.startswith(("-", "~")) else word  # so that it is not taken for an option
            words.append(str(word))
        return words


def next_steps(results: Results, conclusion: Conclusion, folder: Path) -> list[Step]:
    """Return two or three commands, those that the advice calls for first."""
    steps = [*_advised(results, conclusion, folder), _ask(results, folder)]
    if conclusion.kind == "ship":
        steps.append(Step("export it, with its model card", ("publish", folder)))
        if not shuffled_controls(results) and results.teacher in ("exact", "tally") and _trainable(results):
            words = ("run", folder, "--shuffled-control", *_options(_variant_of_the_best(results, folder)))
            steps.append(Step("train the shuffled control, and compare", words))
    if len(steps) < 2:
        steps.append(Step("print every table, and write the report", ("report", folder, "--verbose")))
    return steps


def _advised(results: Results, conclusion: Conclusion, folder: Path) -> Iterator[Step]:
    """Yield commands that follow the advice. Each changes what is trained or measured.

    They start from the recipe of the run's first variant, so they repeat the options that this sweep had beyond it.
    """
    swept, ways = results.provenance["recipe"], results.more_questions
    recipes = [*(one["recipe"] for one in read_manifest(folder)["variants"].values()), swept]
    values = swept | {"judge": swept["judge"] | {"model": (results.provenance.get("judge") or {}).get("model")}}
    kept = {
        f"{section}.{key}": value
        for section in ("questions", "sweep", "judge")
        for key, value in values[section].items()
        if _OF_A_SWEEP.fullmatch(f"{section}.{key}") and value != recipes[0][section].get(key, value)
        if section != "judge" or results.kinds
    }

    def sweep(purpose: str, changes: Mapping[str, Any]) -> Step:
        checkpoints = map(_path_or_name, swept["sweep"]["checkpoints"])
        return Step(purpose, ("sweep", folder, *checkpoints, *_options(kept | dict(changes))))

    def train(purpose: str, changes: dict[str, Any]) -> Step:
        unset: dict[str, Any] = {"checkpoints": [], "chosen": None}  # or the new adapter could not be the best
        every = {f"sweep.{key}": none for key, none in unset.items() if swept["sweep"].get(key)}
        return Step(purpose, ("run", folder, *_options(kept | every | changes)))

    if conclusion.sweep_with:
        yield sweep(f"sweep again, with {conclusion.sweep_with[0]} changed", dict([conclusion.sweep_with]))
    elif conclusion.kind == "judge":
        yield Step("test the judge", ("check-judge", "--run", folder))
        if swept["judge"]["model"] != PAPERS_JUDGE:
            yield sweep("use the paper's judge, on a GPU", {"judge.model": PAPERS_JUDGE, "judge.revision": None})
    elif conclusion.needed and ways and "questions.test_share" not in ways:
        yield sweep("evaluate on more of your questions", {key: int(value) for key, value in ways.items()})
    elif conclusion.needed:
        if ways:
            name = _unused(folder, "more-tested")  # swept alone, since the others were trained on its test questions
            moved = {"variant": name, **ways, "sweep.checkpoints": f"[{name}/*]", "stages": _TRAINING}
            yield train("train again, with more questions kept for the test", moved)
        new = {"questions.sets": "[{source: more.csv, use: test}]", "sweep.chosen": results.best}
        yield sweep("put new questions in more.csv, and test on them", new)
    elif conclusion.kind in ("ship", "unscored"):
        return
    elif not _trainable(results):
        new = {"variant": _unused(folder, "more"), "questions.sets": "[more.csv]", "stages": _TRAINING}
        yield train("put questions in more.csv, and train on them", new)
    elif conclusion.kind == "untrained":
        yield train("train an adapter, and evaluate it", {"stages": _TRAINING})
    elif conclusion.kind == "control":
        yield train("train the real adapter", {"variant": _unused(folder, "real"), "summarize.shuffle_shares": False})
    else:
        yield train(*_retrained(results, conclusion, folder, recipes))


def _retrained(
    results: Results, conclusion: Conclusion, folder: Path, recipes: list[Any]
) -> tuple[str, dict[str, Any]]:
    """Return a purpose and its changes, which go beyond those of every variant so far."""
    _, stage = training_of(str(results.best))
    changes: dict[str, Any]
    if conclusion.kind == "seeds":
        seeds = {seed for one in recipes for seed in one.get(stage, {}).get("seeds", ())}
        seeds |= set(range(2 * max(len(one.seeds) for one in results.systems)))
        purpose, changes = "train more seeds", _variant_of_the_best(results, folder) | {f"{stage}.seeds": sorted(seeds)}
    elif conclusion.kind == "collapsed" and stage in ("dpo", "grpo"):
        purpose, rate = f"a gentler {stage.upper()}", min(one[stage]["learning_rate"] for one in recipes) / 4
        changes = {"variant": _unused(folder, "gentler"), f"{stage}.learning_rate": f"{rate:.2g}"}
    else:
        stage, purpose = "sft", "train again, twice as long"
        key = "max_steps" if recipes[0]["sft"].get("max_steps", 0) > 0 else "num_train_epochs"
        longest = max(one["sft"].get(key, 0) for one in recipes)
        changes = {"variant": _unused(folder, "longer"), f"sft.{key}": f"{2 * longest:g}"}
    if recipes[0]["summarize"]["shuffle_shares"]:
        changes["summarize.shuffle_shares"] = False
    if not {stage, "sweep"} <= set(recipes[0]["stages"]):
        changes["stages"] = _TRAINING.replace("sft", "sft" if stage == "sft" else f"sft,pairs,{stage}")
    return purpose, changes


def _options(changes: Mapping[str, Any]) -> Iterator[str | Path]:
    for key, value in changes.items():
        yield f"--{key}"
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        yield _path_or_name(text) if key.endswith(("source", "model", "chosen")) else text


def _ask(results: Results, folder: Path) -> Step:
    system = next(one for one in results.systems if one.name == checkpoint_in_focus(results))
    if system.folder is None:
        policy = _path_or_name(results.provenance["policy"]["model"])
        return Step("see the base model's own answers and their shares", ("ask", _QUESTION, "--model", policy))
    place = folder / system.folder
    if not (system.identity or {}).get("adapter"):
        return Step("see its answers and their shares", ("ask", _QUESTION, "--model", place))
    return Step("try it", ("ask", _QUESTION, "--adapter", place.parent if place.name == "final" else place))


def _path_or_name(name: str) -> str | Path:
    path = Path(name).expanduser()
    return path if path.is_absolute() or path.exists() else name


def _variant_of_the_best(results: Results, folder: Path) -> dict[str, Any]:
    variant, _ = training_of(str(results.best))
    return {"variant": variant} if variant != "main" and variant in read_manifest(folder)["variants"] else {}


def _trainable(results: Results) -> bool:
    return any(splits["train"] for splits in results.provenance["questions"].values())


def _unused(folder: Path, name: str) -> str:
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(one for one in names if not (folder / "adapters" / one).exists())


def print_ending(folder: Path, outcomes: Mapping[str, Mapping[str, Any]]) -> None:
    """Print what the stages that just ran have found, given what each returned."""
    page = outcomes.get("report", {}).get("page")
    if "explain" in outcomes and ("sweep" not in outcomes or is_verbose()):
        tables.print_explanations(folder / outcomes["explain"]["results"])
    if "sweep" in outcomes or (page and is_verbose()):
        sweep = folder / "sweeps" / outcomes["sweep"]["sweep"] if "sweep" in outcomes else last_sweep(folder)
        results, console = read_results(sweep), Console(highlight=False, soft_wrap=True)
        if is_verbose():
            tables.print_tables(tables.result_tables(results), [*chain(*warnings_in_order(results))], [""])
        for line in screen(results, list(read_question_results(sweep)), folder, Path(page or sweep / "tables.md")):
            console.print(line)
    elif page:
        print(printable(page))


def screen(results: Results, questions: Sequence[QuestionResult], folder: Path, details: Path) -> list[Text]:
    """Return at most `LINES` lines of at most `COLUMNS` cells. Examples give way to the first warning."""
    found, focus, shown = conclude(results, questions), checkpoint_in_focus(results), overview_tables(results)
    opening = _wrapped(found.headline, 2, f"bold {_TONES.get(found.kind, 'yellow')}")
    opening += _wrapped(found.evidence, 6) + _wrapped(found.advice, 2, "bold")
    figures = [line for table in shown if table.rows for line in _table(table)]
    if figures:
        # Only the report has room to define each confidence.
        notes = (
            one for table in shown for one in table.note.splitlines() if one.split(":")[0] not in tables.CONFIDENCES
        )
        figures += _wrapped(" ".join([*notes, tables.BRACKETS]), 7, "dim")
    (place,) = Step("", (details,)).typed_in(Path.cwd())
    closing = [*map(Text, chop_cells(printable(f"Details: {place}"), COLUMNS)), Text("Next:", "bold")]
    closing += [line for step in next_steps(results, found, folder) for line in _command(step)]
    room = LINES - sum(len(block) + 1 for block in (opening, figures) if block) - len(closing)
    warnings = [_wrapped(f"Warning: {one}", 3, "yellow") for one in chain(*warnings_in_order(results))]
    asked = [_example(one, focus) for one in examples(results, questions, focus)]
    kept_free = len(warnings[0]) + min(len(warnings), 2) if warnings else 0
    while asked and sum(map(len, asked)) + 1 > room - kept_free:
        del asked[len(asked) // 2]
    middle = [line for example in asked for line in example]
    room -= len(middle) + 2 if middle else 1
    warned: list[Text] = []
    while warnings and len(warned) + len(warnings[0]) + (len(warnings) > 1) <= room:
        warned += warnings.pop(0)
    if warnings:
        warned.append(Text(f"Warnings that did not fit: {len(warnings)}. See Details.", "yellow"))
    return [line for block in (opening, middle, figures, warned, closing) if block for line in (*block, Text())][:-1]


def _example(example: Example, focus: str) -> list[Text]:
    real, says = "  real answers: ", f"  {_shortened(focus, 24)} says: "
    width, lines = max(cell_len(real), cell_len(says)), [_cut(example.question, "bold")]
    named, rest = [(_cut(answer, width=36).plain, share) for answer, share in example.answers], dict(example.rest)
    while named or rest:  # the rarest answers join the rest until the line fits, so that it still adds up to the whole
        text = ", ".join(f"{answer} {format_percent(share)}" for answer, share in (*named, *rest.items()))
        if cell_len(text) <= COLUMNS - width or len(named) < 2:
            lines.append(Text(real.ljust(width)) + _cut(text, width=COLUMNS - width))
            break
        other = next((name for name in rest if name != "cut off"), "other answers")
        rest = {other: rest.pop(other, 0) + named.pop()[1], **rest}
    if example.said is not None:
        lines.append(Text(says + " " * (width - cell_len(says))) + _cut(example.said, width=COLUMNS - width))
    return lines


def _table(table: TextTable) -> list[Text]:
    """A row that ends in a blank has words in place of its figures, and those may run across the columns."""
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [min(26, max(cell_len(row[index]) for row in rows if row[-1]) + 2) for index in range(1, len(rows[0]))]
    first = min(COLUMNS - sum(widths), max(cell_len(row[0]) for row in rows))
    lines: list[Text] = []
    for name, *cells in rows:
        name = _shortened(name, first)
        padded = (_shortened(cell, width - 2).rjust(width) for cell, width in zip(cells, widths, strict=True))
        line = name + " " * (first - cell_len(name)) + ("".join(padded) if cells[-1] else f"  {cells[0]}")
        lines.append(Text(line, "" if lines else "bold underline"))
        lines[-1].truncate(COLUMNS)
    return lines


def _command(step: Step) -> list[Text]:
    """Lay a command out so that it can be pasted: a long one goes on after a backslash."""
    words = step.typed_in(Path.cwd())
    command = f"  {shlex.join(['reflectune', *words])}"
    if cell_len(f"{command}  # {step.purpose}") <= COLUMNS:
        return [Text.assemble(printable(command), (f"  # {step.purpose}", "dim"))]
    lines = ["  reflectune"]
    for word in words:
        # Quoted pieces that touch are one word to a shell, so even a very long path can go on at a line's start.
        first, *others = map(shlex.quote, chop_cells(word, COLUMNS - 16))
        if cell_len(f"{lines[-1]} {first} \\") > COLUMNS:
            lines[-1:] = [f"{lines[-1]} \\", "   "]
        lines[-1] += f" {first}"
        for piece in others:
            lines[-1:] = [f"{lines[-1]}\\", piece]
    purpose = [Text(f"  # {step.purpose}", "dim")] if "more.csv" in step.purpose else []  # it is an instruction
    return purpose + [Text(printable(line)) for line in lines]


def _cut(text: str, style: str = "", width: int = COLUMNS) -> Text:
    line = Text(printable(" ".join(text.split())), style)
    line.truncate(width, overflow="ellipsis")
    return line


def _shortened(name: str, width: int) -> str:
    """Keep a name's end, where checkpoints differ."""
    return _cut(printable(name)[::-1], width=width).plain[::-1]


def _wrapped(text: str, most: int, style: str = "") -> list[Text]:
    lines = [line.plain.rstrip() for line in Text(printable(" ".join(text.split()))).wrap(Console(), COLUMNS)]
    return [_cut(line, style) for line in (*lines[: most - 1], " ".join(lines[most - 1 :])) if line]
