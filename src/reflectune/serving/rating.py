"""Rate answers that a model has already given, each under its own messages."""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator, Conditions, fit_parameters, out_of_fold, raw_confidences
from reflectune.confidence.estimator import BACKEND_NEEDS, Cache, Evidence, FittedEstimator, Item, unanswered
from reflectune.confidence.rater import OWN_MESSAGES, Rater, identify
from reflectune.data.logs import LoggedAnswer, logged_answers
from reflectune.inference.identity import describe_model
from reflectune.inference.manager import ModelManager
from reflectune.serving.opening import model_options, open_checkpoint
from reflectune.settings.models import GeneratorSettings, NliSettings
from reflectune.settings.recipe import validated
from reflectune.settings.stages import ESTIMATORS, SummaryPrompt
from reflectune.store.calls import TableCache, folder_of, write_ratings
from reflectune.store.checkpoints import Checkpoint, read_calibration
from reflectune.store.files import sole_writer
from reflectune.store.table import Table, is_main, main_first
from reflectune.summaries.one_pass import as_read, reflection_requests, summary_request, write_summaries
from reflectune.summaries.prompts import SUMMARY_WORDING
from reflectune.summaries.shares import Share
from reflectune.summaries.strategies import Summary

log = logging.getLogger(__name__)

_FEWEST_LABELS = 20  # for a probe
_SENTENCE = 8  # words, past which answers that mean the same are seldom worded alike
_BATCH = 32


class SummaryRecord(BaseModel):
    written: Summary


class LogRater:
    """A model that stays loaded, and the confidences that it gives to logged answers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        answerer: Checkpoint,
        confidences: Sequence[str] | None,
        calibrator: Calibrator | None,
        conditions: Conditions,
    ) -> None:
        self._checkpoint, self._answerer, self._calibrator = checkpoint, answerer, calibrator
        self._models, self._lock = ModelManager(NliSettings()), threading.Lock()
        served = answerer.model.server is not None
        if confidences is None and not (calibrator and calibrator.inputs):
            confidences = ["likelihood", "p_true"] if served else ["likelihood", "p_true", "eagle"]
        self._prompt = (calibrator.prompt if calibrator else None) or conditions.prompt or OWN_MESSAGES
        reflecting = checkpoint.reflecting(self._models)
        self._rater = Rater(self._models, answerer, self._prompt, confidences or (), calibrator, conditions, reflecting)
        if calibrator and calibrator.prompt is None:
            log.warning("This calibration was fitted under a run's answer prompt, so it may not hold for a log.")
        for estimator in self._rater.estimators if served else ():
            if estimator.needs & BACKEND_NEEDS - self._models.backend(answerer).supports:
                raise UserError(f"This server cannot give {estimator.name}; leave out that confidence, or the server.")

    def rate(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Return for each row its `id`, its `correct` if it has one, and each confidence.

        A row has `messages` that end in the answer, or `question` and `response` with optional `system`, `history` and
        `context`. With a calibration there are also `confidence`, `calibrated` and `abstain`.
        """
        with self._lock:
            return self._rate(logged_answers(rows), Cache(_BATCH))[0]

    def rate_into(self, logged: Sequence[LoggedAnswer], output: Path, batch_size: int = _BATCH) -> None:
        """Write the same as JSON Lines, keeping each batch's passes, and sharing them among a launch's processes."""
        model = identify(self._answerer.model, self._answerer.adapter)
        prompt = self._prompt.model_dump(exclude={"max_new_tokens"})
        shared = {"model": describe_model(self._answerer.model, model), "prompt": prompt}

        def table_of(name: str, record: Any, **settings: Any) -> Table[Any]:
            return Table(folder_of(output) / name, record, shared | settings, "confidence")

        rows, evidence = self._rate(logged, TableCache(table_of, batch_size))
        plugins = {name: ESTIMATORS.identity(name) for name in self._rater.names if name not in ESTIMATORS}
        conditions = self._rater.conditions.model_copy(
            update={"model": model, "prompt": self._prompt, "plugins": plugins}
        )
        with main_first() as main:
            if main:
                with sole_writer(folder_of(output)):
                    write_ratings(output, rows, evidence, conditions)
                log.info("Wrote %d rows to %s", len(rows), output)

    def _rate(self, logged: Sequence[LoggedAnswer], cache: Cache) -> tuple[list[dict[str, Any]], list[Evidence]]:
        rater, items = self._rater, [(row.question, row.answer) for row in logged]
        given = self._calibrator.parameters if self._calibrator else {}
        unfitted = [one for one in rater.estimators if isinstance(one, FittedEstimator) and one.name not in given]
        self._check(logged, [one.name for one in unfitted if one.needs_labels])
        evidence = rater.measure(items, self._stated(items, cache) if "summary" in rater.needs else None, cache)
        fitted = self._fitted(logged, evidence, [one.name for one in unfitted])
        rows = []
        for row, one, own in zip(logged, evidence, fitted, strict=True):
            rated = rater.judge(one, (row.question, row.answer))
            line: dict[str, Any] = {"id": row.id}
            line |= {} if row.correct is None else {"correct": row.correct}
            line |= {name: own.get(name, rated.values[name]) for name in rater.names}
            if self._calibrator:
                line |= {"confidence": rated.confidence, "calibrated": rated.calibrated, "abstain": rated.abstain}
            rows.append(line)
        return rows, evidence

    def _check(self, logged: Sequence[LoggedAnswer], needing_labels: list[str]) -> None:
        labels = [row.correct for row in logged if row.correct is not None and row.answer]
        if logged and needing_labels and (len(labels) < _FEWEST_LABELS or min(map(labels.count, (True, False))) < 2):
            raise UserError(
                f"{needing_labels[0]} is fitted on at least {_FEWEST_LABELS} rows with `correct`, some right and some "
                f"wrong, and {len(labels)} have it, {sum(labels)} right; label more, or give a calibration of it."
            )
        grouped = self._rater.needs & {"samples", "enumeration"} and self._rater.conditions.sampling.grouping == "rule"
        if grouped and is_main() and 2 * sum(len(row.answer.split()) > _SENTENCE for row in logged) > len(logged):
            log.warning(
                "Most answers are sentences, which agree only if worded alike; an NLI model (--nli) groups them."
            )

    def _fitted(
        self, logged: Sequence[LoggedAnswer], evidence: Sequence[Evidence], names: list[str]
    ) -> list[dict[str, float | None]]:
        """Rate a labelled row under a fit of the other folds, and any other under a fit of all labelled rows."""
        settings = self._rater.conditions.settings
        own = [Evidence(features={name: one.features[name] for name in names}) for one in evidence]
        labelled = [number for number, row in enumerate(logged) if row.correct is not None]
        known = [own[number] for number in labelled], [bool(logged[number].correct) for number in labelled]
        overall = fit_parameters(*known, settings)
        crossed = dict(zip(labelled, out_of_fold(*known, settings), strict=True))
        return [raw_confidences(one, crossed.get(number, overall)) for number, one in enumerate(own)]

    def _stated(self, items: Sequence[Item], cache: Cache) -> list[list[Share] | None]:
        checkpoint = self._checkpoint
        prompt = checkpoint.usage.summary if checkpoint.usage else SummaryPrompt(examples=True)

        def summarize(batch: Sequence[Item]) -> list[SummaryRecord]:
            questions = [question for question, _ in batch]
            requests = [summary_request(one, prompt) for one in questions]
            if prompt.reflects:
                requests = reflection_requests(self._models.backend(self._answerer), prompt, questions)
            written = write_summaries(self._models.backend(checkpoint), prompt, requests)
            return [SummaryRecord(written=summary) for (summary,) in written]

        settings = {"prompt": prompt.model_dump(), "wording": SUMMARY_WORDING, "adapter": checkpoint.adapter_digest}
        records = cache("own_summaries", SummaryRecord, unanswered(items), summarize, **settings)
        return [as_read(record.written, prompt.style).stated for record in records]


def load_rater(
    model: str | Path,
    confidences: Sequence[str] | None = None,
    *,
    calibration: str | Path | None = None,
    dtype: str | None = None,
    server: str | Mapping[str, Any] | None = None,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
    samples: int = 10,
    max_new_tokens: int = 64,
    nli: str | None = None,
    **settings: Any,
) -> LogRater:
    """Return what rates a model's logged answers. The weights are loaded once, when they are first needed.

    `server` is a URL, or the keys of a recipe's `policy.server`. `samples`, `max_new_tokens` and `nli` say how other
    answers are drawn and grouped, and `settings` are the keys of a recipe's `confidence` section. A `calibration` file
    overrules those four, since its maps hold only under its own.
    """
    if isinstance(confidences, str) or (confidences is not None and not (confidences or calibration)):
        raise UserError(f"Give the confidences as a list, such as [likelihood, eagle] (given {confidences!r}).")
    names = None if confidences is None else [ESTIMATORS.check(str(name)) for name in confidences]
    sampling = {"samples": samples, "nli": nli, "grouping": "entailment" if nli else "rule"}
    prompt = OWN_MESSAGES.model_dump() | {"max_new_tokens": max_new_tokens}
    conditions = validated(Conditions, {"settings": settings, "sampling": sampling, "prompt": prompt})
    calibrator = None if calibration is None else read_calibration(calibration)
    if server is not None:
        reached = {"url": server} if isinstance(server, str) else server
        values = {"model": str(model), "server": reached, "trust_remote_code": trust_remote_code}
        checkpoint = answerer = Checkpoint(str(model), validated(GeneratorSettings, values))
    else:
        opened = open_checkpoint(str(model), base, model_options(dtype, None, trust_remote_code))
        checkpoint, answerer = opened.checkpoint, opened.answerer
    return LogRater(checkpoint, answerer, names, calibrator, conditions)
