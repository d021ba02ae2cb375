"""Run a recipe for each of its `models`, each in a folder of its own, and write one table across them.

A figure over several question sets is the mean of the sets' own, as in the papers. Pooled questions would flatter a
confidence that only tells an easy set from a hard one.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

from reflectune.common import UserError
from reflectune.data.tables import write_csv
from reflectune.report.plots import draw_layers
from reflectune.report.tables import BRACKETS, METRICS, Metric, TextTable, latex, markdown, markdown_text, print_tables
from reflectune.settings.recipe import Recipe
from reflectune.stats.calibration import paired_calibration
from reflectune.stats.intervals import Estimate, mean_of_sets
from reflectune.store.files import write_text
from reflectune.store.records import Results, last_sweep, read_question_results, read_results
from reflectune.store.table import is_main

log = logging.getLogger(__name__)

Outcomes = dict[str, dict[str, Any]]  # what each stage reported
Figures = dict[tuple[str, str, str], dict[str, Estimate]]  # by model, method and metric; then by question set

MEAN = "mean of the sets"
_UNDEFINED = Estimate(None, None, None, 0)
_OF_SUMMARIES = {
    "as_written": METRICS["as_written"],
    "as_written_gain": METRICS["as_written_gain"],
    "neutral_gain": METRICS["neutral_gain"],
    "skill": METRICS["skill"],
    "words": Metric("words", "a summary's length, for which the score does not charge", 1, 0, ""),
    "unreadable": METRICS["unreadable"],
}
_OF_CONFIDENCES = {
    "accuracy": METRICS["accuracy"],
    "ece": METRICS["ece"],
    "auroc": replace(METRICS["auroc"], digits=3),
    "ece_lead": Metric("ECE lead", "by how many points the first confidence's ECE is lower, paired", 100, 1, ""),
    "auroc_lead": Metric("AUROC lead", "by how much the first confidence's AUROC is higher, paired", 1, 3, ""),
}


def each_model(recipe: Recipe) -> list[Recipe]:
    """Return the recipe of each of its `models`, which differ in the policy and the folder alone; or else itself."""
    folders = {re.sub(r"[^\w.-]+", "--", model).strip(".-") or "model": model for model in recipe.models}
    if len(folders) < len(recipe.models):
        raise UserError(
            "Two of the recipe's models would share a folder; name each once, and a folder by its full path."
        )
    return [
        recipe.model_copy(
            update={
                "models": (),
                "run_dir": str(Path(recipe.run_dir, "models", folder)),
                "policy": recipe.policy.model_copy(update={"model": model}),
            }
        )
        for folder, model in folders.items()
    ] or [recipe]


def run_models(recipe: Recipe, check: Callable[[Recipe], object], run: Callable[[Recipe], Outcomes]) -> Outcomes:
    """Run each model's recipe, and compare them. All are checked first: the last one's name may be misspelt."""
    recipes, outcomes = each_model(recipe), {}
    for one in recipes:
        check(one)
    for one in recipes:
        log.info("==== %s", one.policy.model)
        outcomes[one.policy.model] = run(one)
    if is_main() and all({"sweep", "report"} & own.keys() for own in outcomes.values()):
        write_comparison(recipe)
    return outcomes


def write_comparison(recipe: Recipe) -> None:
    """Write and print the table across the models' last sweeps."""
    folder, figures, warnings = Path(recipe.run_dir).expanduser(), Figures(), []
    short, swept = [Path(model).name for model in recipe.models], dict[str, None]()
    for model, one in zip(short if len(set(short)) == len(short) else recipe.models, each_model(recipe), strict=True):
        results = read_results(sweep := last_sweep(Path(one.run_dir).expanduser()))
        warnings += [markdown_text(f"{model}: {warning}") for warning in results.warnings]
        sets = [name for name in results.provenance["questions"] if results.count(name)]
        swept |= dict.fromkeys(sets)
        for name, method, metric, estimate in _figures(recipe, results, sweep, sets):
            figures.setdefault((model, method, metric), {})[name] = estimate
    # A set can exceed one model's context. Its mean of the other sets would not compare with the other models'.
    names = [MEAN, *swept] if len(swept) > 1 else [*swept]
    for by_set in figures.values() if len(swept) > 1 else ():
        by_set[MEAN] = mean_of_sets([by_set.get(name, _UNDEFINED) for name in swept])
    tables = {name: [*_tables(figures, name)] for name in names}
    written = [table for own in tables.values() for table in own]
    write_text(folder / "tables.md", "\n\n".join([*map(markdown, written), *warnings]) + "\n")
    write_text(folder / "tables.tex", "\n\n".join(map(latex, written)) + "\n")
    rows = [
        {"model": model, "set": name, "method": method, "metric": metric, **asdict(estimate)}
        for (model, method, metric), by_set in figures.items()
        for name, estimate in by_set.items()
    ]
    write_csv(folder / "figures.csv", rows)
    panels: dict[str, dict[str, list[Estimate]]] = {name: defaultdict(list) for name in names}
    for ((model, _, metric), by_set), name in product(figures.items(), names):
        if metric == "layer_auroc":
            panels[name][model].append(by_set.get(name, _UNDEFINED))
    draw_layers(panels, folder / "auroc_by_layer.png")
    print_tables(tables[names[0]], after=[f"Each set's table, and every warning: {folder / 'tables.md'}"])


def _figures(
    recipe: Recipe, results: Results, sweep: Path, sets: list[str]
) -> Iterator[tuple[str, str, str, Estimate]]:
    """Yield a set, a method, a metric and its estimate: of the summaries, and of the base model's raw confidences."""
    methods = list(recipe.sweep.confidences)
    if "eagle" in methods:  # whose pass gives this baseline too
        methods.insert(methods.index("eagle") + 1, "self_eval")
    for one in results.figures:
        if one.set in sets and one.split == results.split and one.metric in _OF_SUMMARIES:
            method = "basic" if one.system == "base" else one.system  # the paper's name for the model's own summary
            yield one.set, method, one.metric, Estimate(one.value, one.low, one.high, one.n)
    tested = defaultdict(list)
    for question in read_question_results(sweep):
        if question.outcomes["base"].confidence:
            tested[question.set].append(question.outcomes["base"])
    for name, outcomes in tested.items():
        columns = {method: [one.confidence.get(method) for one in outcomes] for method in methods}
        correct = [bool(one.correct) for one in outcomes]
        for method in methods:
            for metric, of in (("ece", method), ("auroc", method), ("accuracy", None)):
                if not (found := results.figure("base", metric, of, name)):
                    break
                yield name, method, metric, Estimate(found.value, found.low, found.high, found.n)
            if found and method != methods[0]:
                first, own = columns[methods[0]], columns[method]
                yield name, method, "ece_lead", paired_calibration(own, first, correct, recipe.seed).ece
                yield name, method, "auroc_lead", paired_calibration(first, own, correct, recipe.seed).auroc
    for curves in (one for one in results.curves if one.system == "base" and one.set in sets):
        for layer, estimate in enumerate(curves.auroc_by_layer, 1):
            yield curves.set, f"layer {layer}", "layer_auroc", estimate


def _tables(figures: Figures, name: str) -> Iterator[TextTable]:
    """Yield one set's table of summaries and its table of confidences, where the sweeps measured them."""
    for kind, metrics in (("Summaries", _OF_SUMMARIES), ("Confidences, uncalibrated", _OF_CONFIDENCES)):
        own = {key: by_set[name] for key, by_set in figures.items() if key[2] in metrics and name in by_set}
        shown = {metric: look for metric, look in metrics.items() if any(key[2] == metric for key in own)}
        rows = [
            [model, method, *(look.cell(own.get((model, method, metric))) for metric, look in shown.items())]
            for model, method in dict.fromkeys(key[:2] for key in own)
        ]
        if rows:
            count, note = max(one.n for one in own.values()), [look.definition for look in shown.values()]
            if 0 < (judged := max((one.n for key, one in own.items() if key[2].endswith("_gain")), default=0)) < count:
                note.append(f"The judge scored {judged:,} of the questions.")
            note.append(f"{BRACKETS} A dash: undefined, in any one set.")
            title = f"{kind}: {name}, {count:,} questions"
            yield TextTable(title, ["model", "method", *(look.label for look in shown.values())], rows, "\n".join(note))
