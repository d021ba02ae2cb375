"""A sweep at a glance, for the page and the terminal: a short table, three examples, and the commands to run next."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from reflectune.console import is_verbose, printable
from reflectune.report.conclusion import Conclusion, conclude, shuffled_controls, subject_of, training_of, value_of
from reflectune.report.tables import (
    BRACKETS,
    METRICS,
    NOT_LEADING,
    SPLIT_NAMES,
    TextTable,
    fitted_name,
    leading_confidence,
    print_explanations,
    print_tables,
    result_tables,
    system_label,
)
from reflectune.store.manifest import read_manifest
from reflectune.store.records import Outcome, QuestionResult, Results, last_sweep, read_question_results, read_results
from reflectune.summaries.shares import format_percent

_EXAMPLES_AT = (0.1, 0.5, 0.9)  # of the questions, from those that the model is surest of to the least sure
_MOST_METHODS, _MOST_TRAINERS = 6, 3


@dataclass(frozen=True)
class Example:
    """A question, how often the base model gives which answer, and what the checkpoint in focus said."""

    question: str
    answers: list[tuple[str, float]]  # in percent; the named ones, then the rest
    named: int
    summary: str | None
    answer: str | None


def checkpoint_in_focus(results: Results) -> str:
    """Return the best checkpoint; where the sweep chose none, the last one, a shuffled control or the base."""
    trained = [one.name for one in results.systems if one.kind == "checkpoint"]
    controls = [one.name for one in results.systems if one.kind == "control" and one.folder and not one.seeds]
    return results.best or ["base", *controls, *trained][-1]


def overview_table(results: Results) -> TextTable:
    """Return the base, each trainer, the strongest control and the teacher by the leading metrics.

    Its note has a line for each column. A sweep of confidences alone gets a row for each of those instead.
    """
    title = f"{results.count():,} {SPLIT_NAMES[results.split]} questions"
    method, focus = leading_confidence(results), checkpoint_in_focus(results)
    gain = f"{results.kinds[0]}_gain" if results.kinds else None

    def cell(system: str, metric: str, method: str | None) -> str:
        fitted = method and metric == "ece" and results.figure(system, metric, fitted_name(method))
        return METRICS[metric].cell(fitted or results.figure(system, metric, method))

    def line(metric: str, heading: str = "") -> str:
        return f"{heading or METRICS[metric].label}: {METRICS[metric].explained}."

    columns: list[tuple[str, str, str | None, str]] = [("Skill", "skill", None, line("skill", "Skill"))]
    if gain and (judged := results.figure(results.teacher, gain)):
        part = f" on {judged.n} of them" * (judged.n < results.count())
        meaning = f"SelfReflect gain: a judge's preference over greedy{part}, x 1000; higher is better."
        columns.append(("SelfReflect gain", gain, None, meaning))
    columns = [one for one in columns if any(figure.metric == one[1] for figure in results.figures)]
    if method and not columns:
        system = results.best or "base"
        methods = [str(one.method) for one in results.figures if (one.system, one.metric) == (system, "auroc")]
        methods = [one for one in dict.fromkeys([method, *methods]) if not one.endswith("_calibrated")]
        methods = [one for one in methods if one not in NOT_LEADING][:_MOST_METHODS]
        rows = [[one, cell(system, "ece", one), cell(system, "auroc", one)] for one in methods]
        return TextTable(title, ["confidence", "ECE", "AUROC"], rows, "\n".join([line("ece"), line("auroc"), BRACKETS]))
    if method:
        ece = f"ECE: the mean gap between accuracy and the {method} confidence; lower is better."
        columns += [("ECE", "ece", method, ece), ("AUROC", "auroc", method, line("auroc"))]
    columns = columns or [("Accuracy", "accuracy", None, line("accuracy", "Accuracy"))]
    rows = [
        [system_label(results, name), *(cell(name, metric, about) for _, metric, about, _ in columns)]
        for name in leading_systems(results, focus)
    ]
    rows = [row for row in rows if set(row[1:]) != {"-"}]
    roles = " A control only imitates doubt. The teacher writes the training targets."
    notes = [*(one[3] for one in columns), BRACKETS + roles * any(row[0].endswith("(teacher)") for row in rows)]
    return TextTable(title, ["system", *(one[0] for one in columns)], rows, "\n".join(notes))


def leading_systems(results: Results, focus: str) -> list[str]:
    """Return the base, each trainer's last checkpoint in the variant in focus, the best control and the teacher."""
    last = {training_of(one.name): one.name for one in results.systems if one.kind in ("checkpoint", "seeds")}
    last[training_of(focus)] = focus
    trained = [name for (variant, _), name in last.items() if variant == training_of(focus)[0]][-_MOST_TRAINERS:]
    averaged = {name for one in results.systems for name in one.seeds}
    controls = [s.name for s in results.systems if s.kind == "control" and s.name not in (*averaged, "concatenate")]
    strongest: list[str] = []
    for metric in ("share_score", *(f"{kind}_gain" for kind in results.kinds)):
        values = {name: value for name in controls if (value := value_of(results, name, metric)) is not None}
        strongest = strongest or sorted(values, key=lambda name: -values[name])[:1]
    names = dict.fromkeys(["base", *trained, focus, subject_of(results), *strongest, results.teacher])
    return [name for name in names if any(one.name == name for one in results.systems)]


def examples(results: Results, questions: Sequence[QuestionResult], focus: str) -> list[Example]:
    """Pick three questions by how sure the base model is, and never by how well the checkpoint did."""

    def sureness(question: QuestionResult) -> float:
        if question.sampled:
            return max(share.percent for share in question.sampled)
        return confidence_of(question.outcomes.get("base", Outcome()), method) or 0

    method = leading_confidence(results)
    reported = sorted((one for one in questions if one.split == results.split), key=sureness, reverse=True)
    shown = []
    for index in dict.fromkeys(int(place * len(reported)) for place in _EXAMPLES_AT if reported):
        question = reported[index]
        outcome = question.outcomes.get(focus, Outcome())
        summary = outcome.summary.text if outcome.summary else None
        answer = outcome.answer
        if answer is not None:
            confidence = confidence_of(outcome, method)
            facts = [{True: "right", False: "wrong", None: "not graded"}[outcome.correct]]
            answer += f" ({', '.join(facts + ([] if confidence is None else [f'confidence {confidence:.0%}']))})"
        shown.append(Example(question.question, answer_bars(question), len(question.sampled), summary, answer))
    return shown


def answer_bars(question: QuestionResult) -> list[tuple[str, float]]:
    """Return the base model's answers in percent, and then what is left, so that the bars add up to the whole."""
    bars = [(share.answer, share.percent) for share in question.sampled]
    rest = 100 - sum(percent for _, percent in bars)
    if question.cut_off is None:
        unnamed = [("other or cut off", rest)] if bars else []
    else:
        unnamed = [("other answers", rest - 100 * question.cut_off), ("cut off", 100 * question.cut_off)]
    rounding = len(bars) / 2 * all(percent == round(percent) for _, percent in bars)
    if not bars and not question.cut_off:
        return []
    return bars + [(name, one) for name, one in unnamed if one > (0 if name == "cut off" else max(rounding, 0.5))]


def confidence_of(outcome: Outcome, method: str | None) -> float | None:
    """Return an answer's confidence, calibrated where the sweep fitted a map."""
    fitted = outcome.confidence.get(fitted_name(method or "eagle"))
    return outcome.confidence.get(method or "eagle") if fitted is None else fitted


def warnings_in_order(results: Results, focus: str) -> list[str]:
    """Return what was skipped, then the warnings, with those about checkpoints that were not chosen last."""
    others = {one.name for one in results.systems if one.kind == "checkpoint" and one.name != focus}

    def about_another(warning: str) -> bool:
        words = {word.strip(",.;:") for word in warning.split()}
        return focus not in words and bool(words & others)

    return [f"Skipped {name}: {cause}" for name, cause in results.skipped.items()] + sorted(
        results.warnings, key=about_another
    )


_QUESTION = "Who wrote Dracula?"
_TRAINING = "[sample,summarize,sft,sweep,report]"


@dataclass(frozen=True)
class Step:
    """A command, as the words after `reflectune`, and what it is for."""

    purpose: str
    words: tuple[str, ...]

    @property
    def command(self) -> str:
        """The line for a shell."""
        return shlex.join(["reflectune", *self.words])


def next_steps(results: Results, conclusion: Conclusion, folder: Path) -> list[Step]:
    """Return two or three commands, the one that the advice calls for first."""
    run = shortest(folder)
    steps = [*_advised(results, conclusion, folder), _ask(results, folder)]
    if conclusion.kind == "ship":
        steps.append(Step("export it, with its model card", ("publish", run)))
        variant, _ = training_of(str(results.best))
        if not shuffled_controls(results) and results.teacher in ("exact", "tally") and _trainable(results):
            trained_here = variant != "main" and variant in read_manifest(folder)["variants"]
            words = ("run", run, "--shuffled-control", *["--variant", variant] * trained_here)
            steps.append(Step("train the shuffled control, and compare", words))
    if len(steps) < 2:
        steps.append(Step("print every table, and write the report", ("report", run, "--verbose")))
    return steps


def _advised(results: Results, conclusion: Conclusion, folder: Path) -> list[Step]:
    run, recipe = shortest(folder), results.provenance["recipe"]
    every = ("--sweep.checkpoints", "[]") if recipe["sweep"]["checkpoints"] else ()
    if conclusion.sweep_with:
        key, value = conclusion.sweep_with
        return [Step(f"sweep again, with {key} changed", ("sweep", run, f"--{key}", value))]
    if conclusion.kind == "judge":
        # On a run's own answers the check tallies the teacher's samples, and the exact teacher draws none.
        which = ("--judge", recipe["judge"]["model"]) if results.teacher == "exact" else ("--run", run)
        return [Step("test the judge", ("check-judge", *which))]
    if conclusion.needed and (limit := _raised_limit(results, conclusion.needed)):
        return [Step("evaluate on more of your questions", ("sweep", run, "--questions.limit", str(limit)))]
    if not _trainable(results):
        return []
    if conclusion.kind == "untrained":
        return [Step("train an adapter, and evaluate it", ("run", run, "--stages", _TRAINING, *every))]
    if conclusion.kind == "control":
        changes = ("--variant", _unused(folder, "real"), "--summarize.shuffle_shares", "false", *every)
        return [Step("the real adapter", ("run", run, *changes))]
    if conclusion.kind in ("style", "collapsed"):
        return _retrained(results, conclusion, folder, every)
    return []


def _retrained(results: Results, conclusion: Conclusion, folder: Path, every: tuple[str, ...]) -> list[Step]:
    """A new variant starts from the recipe of the run's first, so that is the one whose value is changed."""
    variants = read_manifest(folder)["variants"]
    recipe = next(iter(variants.values()))["recipe"] if variants else results.provenance["recipe"]
    _, stage = training_of(str(results.best))
    if conclusion.kind == "collapsed" and stage in ("dpo", "grpo"):
        name, purpose = "gentler", f"a gentler {stage.upper()}"
        changes = [f"--{stage}.learning_rate", f"{recipe[stage]['learning_rate'] / 4:.2g}"]
    else:
        stage, name, purpose = "sft", "longer", "train again, twice as long"
        key = "max_steps" if recipe["sft"].get("max_steps", 0) > 0 else "num_train_epochs"
        longest = max(one["recipe"]["sft"].get(key, 0) for one in [*variants.values(), {"recipe": recipe}])
        changes = [f"--sft.{key}", f"{2 * longest:g}"]
    if recipe["summarize"]["shuffle_shares"]:
        changes += ["--summarize.shuffle_shares", "false"]
    if not {stage, "sweep"} <= set(recipe["stages"]):
        changes += ["--stages", _TRAINING.replace("sft", "sft" if stage == "sft" else f"sft,pairs,{stage}")]
    return [Step(purpose, ("run", shortest(folder), "--variant", _unused(folder, name), *changes, *every))]


def _ask(results: Results, folder: Path) -> Step:
    focus = checkpoint_in_focus(results)
    system = next(one for one in results.systems if one.name == focus)
    if system.folder is None:
        policy = results.provenance["recipe"]["policy"]["model"]
        return Step("see the base model's own answers and their shares", ("ask", _QUESTION, "--model", policy))
    place = folder / system.folder
    if not (system.identity or {}).get("adapter"):
        return Step("see its answers and their shares", ("ask", _QUESTION, "--model", shortest(place)))
    place = place.parent if place.name == "final" else place
    return Step("try it", ("ask", _QUESTION, "--adapter", shortest(place)))


def _raised_limit(results: Results, needed: int) -> int | None:
    """Return a `questions.limit` that yields about so many questions, if that limit is what cut a set short."""
    limit = results.provenance["recipe"]["questions"]["limit"]
    if limit and any(sum(splits.values()) == limit for splits in results.provenance["questions"].values()):
        return int(math.ceil(limit * needed / results.count() / 100) * 100)
    return None


def _trainable(results: Results) -> bool:
    return any(splits["train"] for splits in results.provenance["questions"].values())


def _unused(folder: Path, name: str) -> str:
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(one for one in names if not (folder / "adapters" / one).exists())


def shortest(path: Path) -> str:
    """Write a path as short as it can be from here, and so that it is not taken for an option."""
    shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{shown}" if shown.startswith(("-", "~")) else shown


LINES, COLUMNS = 40, 100
TONES = {"ship": "green", "style": "red", "collapsed": "red", "control": "red"}


def print_ending(folder: Path, outcomes: Mapping[str, Mapping[str, Any]]) -> None:
    """Print what the stages that just ran have found, given what each returned."""
    page = outcomes.get("report", {}).get("page")
    if "explain" in outcomes and ("sweep" not in outcomes or is_verbose()):
        print_explanations(folder / outcomes["explain"]["results"])
    if "sweep" in outcomes or (page and is_verbose()):
        sweep = folder / "sweeps" / outcomes["sweep"]["sweep"] if "sweep" in outcomes else last_sweep(folder)
        results = read_results(sweep)
        if is_verbose():
            print_tables(result_tables(results), warnings_in_order(results, checkpoint_in_focus(results)), [""])
        console = Console(highlight=False, soft_wrap=True)
        for line in screen(
            results, list(read_question_results(sweep)), folder, shortest(Path(page or sweep / "tables.md"))
        ):
            console.print(line)
    elif page:
        print(printable(page))


def screen(results: Results, questions: Sequence[QuestionResult], folder: Path, details: str) -> list[Text]:
    """Return at most `LINES` lines of at most `COLUMNS` cells. Warnings get the room that the rest leaves."""
    found, focus = conclude(results, questions), checkpoint_in_focus(results)
    opening = [
        *_wrapped(found.headline, 2, f"bold {TONES.get(found.kind, 'yellow')}"),
        *_wrapped(found.evidence, 3),
        *_wrapped(found.advice, 2, "bold"),
    ]
    shown = examples(results, questions, focus)
    middle = [line for one in shown for line in _example(one, focus)]
    table = _table(overview_table(results))
    closing = [
        *(Text(part) for part in chop_cells(printable(f"Details: {details}"), COLUMNS)),
        Text("Next:", "bold"),
        *(line for step in next_steps(results, found, folder) for line in _command(step)),
    ]
    warnings = warnings_in_order(results, focus)
    blocks = [opening, middle, table, [], closing]

    def room() -> int:
        return LINES - sum(len(block) + 1 for block in blocks if block) + 1

    while room() < 2 * bool(warnings) and middle:  # only very long paths leave no room
        del middle[-3:]
    blocks[3] = _warnings(warnings, room() - 1)
    return [line for block in blocks if block for line in (*block, Text())][:-1]


def _example(example: Example, focus: str) -> list[Text]:
    lines = [_cut(example.question, "bold")]
    name = _shortened(focus, 24)
    width = max(cell_len(f"{name} says:"), len("real answers:"))

    def row(label: str, text: str) -> Text:
        return _cut(text, opening=f"  {label}{' ' * (width - cell_len(label))} ")

    if example.answers:
        room, rest = COLUMNS - width - 3, example.answers[example.named :]
        named = [(_clipped(answer, 36), percent) for answer, percent in example.answers[: example.named]]
        while True:  # the rarest answers join the rest until the line fits, so that it still adds up to the whole
            text = ", ".join(f"{answer} {format_percent(percent)}" for answer, percent in (*named, *rest))
            if cell_len(text) <= room or len(named) < 2:
                break
            other = rest[0] if rest and rest[0][0] != "cut off" else ("other answers", 0.0)
            rest = [(other[0], other[1] + named.pop()[1]), *(one for one in rest if one[0] == "cut off")]
        lines.append(row("real answers:", text))
    if example.summary is not None:
        lines.append(row(f"{name} says:", example.summary or "(nothing)"))
    elif example.answer is not None:
        lines.append(row(f"{name} says:", example.answer))
    return lines


def _table(table: TextTable) -> list[Text]:
    if not table.rows:
        return []
    rows = [[table.title, *table.header[1:]], *table.rows]
    widths = [max(cell_len(row[index]) for row in rows) + 2 for index in range(1, len(rows[0]))]
    first = min(COLUMNS - sum(widths), max(cell_len(printable(row[0])) for row in rows))
    lines: list[Text] = []
    for name, *cells in rows:
        name = _shortened(name, first)
        line = name + " " * (first - cell_len(name)) + "".join(map(str.rjust, cells, widths))
        lines.append(Text(line, "" if lines else "bold underline"))
    return lines + [_cut(note, "dim") for note in table.note.splitlines()]


def _warnings(warnings: Sequence[str], room: int) -> list[Text]:
    lines: list[Text] = []
    for index, warning in enumerate(warnings):
        whole, left = _wrapped(f"Warning: {warning}", 3, "yellow"), len(warnings) - index
        if len(lines) + len(whole) + (left > 1) > room:
            return [*lines, Text(f"{left} {'more ' * bool(lines)}warning{'s' * (left > 1)}: see Details.", "yellow")]
        lines += whole
    return lines


def _command(step: Step) -> list[Text]:
    """Lay a command out so that it can be pasted: a long one goes on after a backslash."""
    commented = f"  {step.command}  # {step.purpose}"
    if cell_len(commented) <= COLUMNS:
        return [Text.assemble(printable(f"  {step.command}"), (f"  # {step.purpose}", "dim"))]
    if cell_len(step.command) + 2 <= COLUMNS:
        return [Text(printable(f"  {step.command}"))]
    lines = ["  reflectune"]
    for word in step.words:
        # Quoted pieces that touch are one word to a shell, so even a very long path can go on at a line's start.
        first, *others = map(shlex.quote, chop_cells(word, COLUMNS - 16))
        if cell_len(f"{lines[-1]} {first} \\") > COLUMNS:
            lines[-1:] = [f"{lines[-1]} \\", "   "]
        lines[-1] += f" {first}"
        for piece in others:
            lines[-1:] = [f"{lines[-1]}\\", piece]
    return [Text(printable(line)) for line in lines]


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _clipped(text: str, width: int) -> str:
    line = Text(_one_line(text))
    line.truncate(width, overflow="ellipsis")
    return line.plain


def _cut(text: str, style: str = "", opening: str = "") -> Text:
    return Text(opening + _clipped(text, COLUMNS - cell_len(opening)), style)


def _shortened(name: str, width: int) -> str:
    """Keep a name's end, where checkpoints differ."""
    return _clipped(_one_line(name)[::-1], width)[::-1]


def _wrapped(text: str, most: int, style: str = "") -> list[Text]:
    lines = [line.plain.rstrip() for line in Text(_one_line(text)).wrap(Console(), COLUMNS)]
    return [_cut(line, style) for line in (*lines[: most - 1], " ".join(lines[most - 1 :])) if line]
