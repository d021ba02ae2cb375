"""Measure how sure a checkpoint is of its greedy answers. The model's passes are stored; the rest is recomputed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectune.confidence.calibrator import Conditions
from reflectune.confidence.estimator import BACKEND_NEEDS, Evidence, Passes, gather_evidence, load_estimator, needs_of
from reflectune.data.question import Question
from reflectune.data_gen.sample import draw_samples
from reflectune.data_gen.summaries import own_summaries
from reflectune.inference.manager import ModelManager
from reflectune.settings.stages import SamplingSettings
from reflectune.store.calls import TableCache
from reflectune.store.checkpoints import CALIBRATION_FILE, Checkpoint
from reflectune.store.files import write_json
from reflectune.store.records import Results, SampleSet, key_of, write_output
from reflectune.store.run import Run
from reflectune.store.table import Record, Table


class AgreementRecord(Record):
    """The share of the teacher samples, or of the model's own summary, that goes to the greedy answer."""

    share: float | None


def conditions_of(run: Run) -> Conditions:
    """Return how the sweep measures confidences, so that `ask` can do the same. It names no local path."""
    recipe = run.recipe
    nli = None if Path(recipe.nli.model).exists() else recipe.nli.model
    sampling = SamplingSettings(
        samples=recipe.sample.teacher,
        seed=recipe.seed,
        grouping=run.grouping_mode,
        nli=nli,
        reader=recipe.summarize.reader,
    )
    return Conditions(settings=recipe.confidence, sampling=sampling, finals=run.finals)


def measure_confidences(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[Question, Evidence]:
    """Apply the methods of `sweep.confidences`. All but the checkpoint's own summary comes from its `answerer`."""
    recipe, answerer = run.recipe, checkpoint.answerer
    estimators = [load_estimator(name, recipe.plugins) for name in dict.fromkeys(recipe.sweep.confidences)]
    needs, greedy = needs_of(estimators), run.samples("greedy", answerer)
    sets: list[SampleSet] = ["greedy", "teacher"] if "samples" in needs else ["greedy"]
    draw_samples(run, models, answerer, questions, lambda _: sets)
    backend = models.backend(answerer, needs & BACKEND_NEEDS)
    through_server = {} if "states" in backend.supports else {"through_server": True}

    def table_of(name: str, record: Any, **settings: Any) -> Table[Any]:
        return run.table(f"confidence/{name}", record, "sweep", answers=greedy.settings, **through_server, **settings)

    cached = TableCache(table_of, recipe.sweep.batch_size, f" of {answerer.name}")
    sampling = conditions_of(run).sampling
    grouper = run.grouper(models, whole_replies=True)
    passes = Passes(backend, run.answer_prompt, recipe.confidence, sampling, grouper, needs, cached)
    sources = {}
    if "samples" in needs:
        teacher = run.samples("teacher", answerer)
        sources["self_consistency"] = teacher.settings
        passes.drawn = {question: teacher[key_of(question)].completions for question in questions}
    if "enumeration" in needs and recipe.sample.floor == recipe.confidence.answer_floor:
        likely = run.likely(answerer)
        found = {one: likely[key_of(one)].answers for one in questions if key_of(one) in likely}
        passes.enumerated = {one: [(part.text, part.probability) for part in row] for one, row in found.items()}
    if "summary" in needs and run.prompt_of(checkpoint).style == "shares":
        sources["stated"] = run.one_pass(checkpoint).settings
        passes.stated = {one: own[0].stated for one, own in own_summaries(run, models, checkpoint, questions).items()}
    else:
        estimators = [one for one in estimators if "summary" not in one.needs]
    passes.reflecting = checkpoint.reflecting(models)
    estimators = [one for one in estimators if passes.reflecting or "reflecting" not in one.needs]
    items = [(question, greedy[key_of(question)].answers[0]) for question in questions]
    evidence = dict(zip(questions, gather_evidence(estimators, items, passes), strict=True))
    for name in sources.keys() & set(recipe.sweep.confidences):
        settings = {"answers": greedy.settings, "of": sources[name], "grouping": run.grouping}
        shares = (AgreementRecord(key=key_of(one), share=evidence[one].raw[name]) for one in questions)
        write_output(run.table(f"confidence/{name}", AgreementRecord, "sweep", **settings), shares)
    return evidence


def save_calibrations(run: Run, results: Results, checkpoints: Sequence[Checkpoint]) -> None:
    """Write each adapter's calibration. Where this sweep could have fitted one and did not, an older one is stale."""
    settings = run.recipe.sweep
    if "confidence" not in settings.columns or "dev" not in settings.splits:
        return
    for checkpoint in checkpoints:
        folder, calibrator = checkpoint.adapter, results.calibrators.get(checkpoint.name)
        if not folder or not folder.resolve().is_relative_to(run.folder.resolve()) or asked_otherwise(run, checkpoint):
            continue
        if calibrator and calibrator.platt:
            write_json(folder / CALIBRATION_FILE, calibrator.model_dump(mode="json"))
        else:
            (folder / CALIBRATION_FILE).unlink(missing_ok=True)


def asked_otherwise(run: Run, checkpoint: Checkpoint) -> bool:
    """Tell whether `ask` would get this checkpoint's answers under another prompt than the sweep did."""
    usage = checkpoint.usage
    return usage is not None and (usage.answer, usage.thinking) != (run.answer_prompt, run.recipe.policy.thinking)
