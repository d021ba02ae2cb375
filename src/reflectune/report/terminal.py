"""How a run ends on standard output: one screen that says what was found and what to do next."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from reflectune.console import is_verbose, printable
from reflectune.report.conclusion import conclude
from reflectune.report.explanations import print_explanations
from reflectune.report.next_steps import Step, next_steps, shortest
from reflectune.report.overview import Example, checkpoint_in_focus, examples, overview_table, warnings_in_order
from reflectune.report.tables import TextTable, print_tables, result_tables
from reflectune.store.results import QuestionResult, Results, last_sweep, read_question_results, read_results
from reflectune.summaries.shares import format_percent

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
