"""Rate answers that a model has already given, each under its own messages."""

import logging
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reflectune.common import UserError
from reflectune.confidence.calibrator import (
    Calibrator,
    Conditions,
    fit_parameters,
    out_of_fold,
    question_digest,
    raw_confidences,
    repeats,
    system_digest,
)
from reflectune.confidence.estimator import (
    REFLECTED,
    Cache,
    Evidence,
    FittedEstimator,
    Item,
    load_estimator,
    unanswered,
)
from reflectune.confidence.rater import OWN_MESSAGES, REPLY_TOKENS, Rater, identify
from reflectune.data.logs import LoggedAnswer, id_key, logged_answers
from reflectune.inference.chat_server import ChatServerSettings
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.identity import describe_model
from reflectune.inference.loading import load_chat
from reflectune.inference.manager import ModelManager
from reflectune.serving.opening import model_options, open_checkpoint, open_server
from reflectune.settings.models import NliSettings
from reflectune.settings.recipe import validated
from reflectune.settings.stages import ESTIMATORS, AnswerPrompt, SummaryPrompt
from reflectune.store.calls import TableCache, folder_of, server_mark, write_ratings
from reflectune.store.checkpoints import Checkpoint, read_calibration
from reflectune.store.files import sole_writer
from reflectune.store.table import Table, from_all, is_main, main_first
from reflectune.summaries.one_pass import as_read, reflection_requests, summary_request, write_summaries
from reflectune.summaries.prompts import SUMMARY_WORDING
from reflectune.summaries.shares import Share
from reflectune.summaries.strategies import Summary

log = logging.getLogger(__name__)

_FEWEST_LABELS = 20  # for a probe
_BATCH = 32
_USUAL = ["likelihood", "p_true", "eagle"]
_PROBE = [{"role": "user", "content": "Name a city."}], "Lima, in Peru"


class SummaryRecord(BaseModel):
    written: Summary


class LogRater:
    """A model that stays loaded, and the confidences that it gives to logged answers."""

    def __init__(
        self, checkpoint: Checkpoint, confidences: Sequence[str], calibrator: Calibrator | None, conditions: Conditions
    ) -> None:
        self._checkpoint, self._answerer, self._calibrator = checkpoint, checkpoint.answerer, calibrator
        self._models, self._lock = ModelManager(NliSettings()), threading.Lock()
        self._prompt = (calibrator.prompt if calibrator else None) or conditions.prompt or OWN_MESSAGES
        if calibrator and calibrator.prompt is None:  # a sweep's: the rater is to see that its prompt is not the log's
            swept = checkpoint.usage.answer if checkpoint.usage else AnswerPrompt()
            calibrator = calibrator.model_copy(update={"prompt": swept})
        self._reflecting = reflecting = checkpoint.reflecting(self._models)
        self._rater = Rater(self._models, self._answerer, self._prompt, confidences, calibrator, conditions, reflecting)
        self._rater.checked()

    def rate(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Return for each row its `id`, its `correct` if it has one, each confidence, and what `calibrate` must know.

        A row has `messages` that end in the answer, or `question` and `response` with optional `system`, `history` and
        `context`. With a calibration there are also `confidence`, `calibrated`, `abstain` and `notes`.
        """
        with self._lock:
            return self._rate(logged_answers(rows), Cache(_BATCH))[0]

    def rate_into(self, logged: Sequence[LoggedAnswer], output: Path, batch_size: int = _BATCH) -> None:
        """Write the same as JSON Lines, keeping each batch's passes, and sharing them among a launch's processes."""
        model, prompt = self._answerer.model, self._prompt.model_dump(exclude={"max_new_tokens"})
        shared: dict[str, Any] = {"model": describe_model(model, self._conditions["model"]), "prompt": prompt}
        if model.server and "logprobs" in (server := self._models.backend(self._answerer)).supports:
            (logprobs,) = server.logprobs([_PROBE[0]], [_PROBE[1]])  # one address may serve other weights tomorrow
            shared["weights"] = from_all(server_mark(output, sum(logprobs or ())) if is_main() else None)[0]

        def table_of(name: str, record: Any, **settings: Any) -> Table[Any]:
            return Table(folder_of(output) / name, record, shared | settings, "confidence")

        rows, evidence = self._rate(logged, TableCache(table_of, batch_size))
        with main_first() as main:
            if main:
                with sole_writer(folder_of(output)):
                    write_ratings(output, rows, evidence)
                log.info("Wrote %d rows to %s", len(rows), output)

    @cached_property
    def _conditions(self) -> dict[str, Any]:
        """Whose numbers these are, and the settings that are not the defaults. Each row carries them."""
        rater, reflecting = self._rater, self._reflecting
        return Conditions(
            settings=rater.conditions.settings,
            sampling=rater.conditions.sampling,
            finals=rater.conditions.finals,
            prompt=self._prompt,
            model=identify(self._answerer.model, self._answerer.adapter),
            reflector=reflecting.identity if reflecting and rater.needs & REFLECTED else None,
            plugins={name: ESTIMATORS.identity(name) for name in rater.names if name not in ESTIMATORS},
        ).model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        """Matches the model's stop and padding tokens at the end of an answer that was decoded with them."""
        if isinstance(self._answerer.model.server, ChatServerSettings):  # whose tokenizer is unknown
            return re.compile("$")
        chat = load_chat(self._answerer.model, adapter=self._answerer.adapter)
        tokens = {*StopRules(chat, None).stop_tokens, chat.tokenizer.pad_token_id} - {None}
        texts = "|".join(re.escape(chat.tokenizer.decode([token])) for token in tokens)
        return re.compile(rf"(?:(?:{texts})\s*)+$")

    def _rate(self, logged: Sequence[LoggedAnswer], cache: Cache) -> tuple[list[dict[str, Any]], list[Evidence]]:
        rater, items = self._rater, [(row.question, self._end_of_turn.sub("", row.answer).rstrip()) for row in logged]
        given = self._calibrator.parameters if self._calibrator else {}
        unfitted = [one for one in rater.estimators if isinstance(one, FittedEstimator) and one.name not in given]
        digests = [question_digest(row.question) for row in logged]
        groups = repeats([(id_key(row.id), own) for row, own in zip(logged, digests, strict=True)])
        # Of a question that was logged again, the first labelled row is fitted on, and all share its fold.
        firsts = (next((row for row in group if logged[row].correct is not None), None) for group in groups)
        labelled = {first: group for first, group in zip(firsts, groups, strict=True) if first is not None}
        self._check(logged, labelled, [one.name for one in unfitted if one.needs_labels])
        evidence = rater.measure(items, self._stated(items, cache) if "summary" in rater.needs else None, cache)
        fitted = self._fitted(logged, labelled, evidence, [one.name for one in unfitted])
        rows = []
        for row, item, one, own, asked in zip(logged, items, evidence, fitted, digests, strict=True):
            rated = rater.judge(one, item)
            line: dict[str, Any] = {"id": row.id}
            line |= {} if row.correct is None else {"correct": row.correct}
            line |= {name: own.get(name, rated.values[name]) for name in rater.names}
            if self._calibrator:
                line |= {name: getattr(rated, name) for name in ("confidence", "calibrated", "abstain", "notes")}
            line |= {"question_digest": asked, "system_digest": system_digest(row.question)}
            rows.append(line | {"conditions": self._conditions})
        return rows, evidence

    def _check(self, logged: Sequence[LoggedAnswer], labelled: Iterable[int], needing_labels: list[str]) -> None:
        labels = [bool(logged[row].correct) for row in labelled if logged[row].answer]
        if logged and needing_labels and (len(labels) < _FEWEST_LABELS or min(map(labels.count, (True, False))) < 2):
            raise UserError(
                f"{needing_labels[0]} is fitted on at least {_FEWEST_LABELS} rows with `correct`, some right and some "
                f"wrong, and {len(labels)} questions have it, {sum(labels)} right; label more, or give a calibration."
            )

    def _fitted(
        self, logged: Sequence[LoggedAnswer], labelled: dict[int, list[int]], evidence: list[Evidence], names: list[str]
    ) -> list[dict[str, float | None]]:
        """Rate a labelled question under a fit of the other folds, and any other under a fit of all labelled ones."""
        own = [Evidence(features={name: one.features[name] for name in names}) for one in evidence]
        known = [own[row] for row in labelled], [bool(logged[row].correct) for row in labelled]
        settings = self._rater.conditions.settings
        overall, folds = fit_parameters(*known, settings), out_of_fold(*known, settings)
        crossed = {row: parameters for group, parameters in zip(labelled.values(), folds, strict=True) for row in group}
        return [raw_confidences(one, crossed.get(row, overall)) for row, one in enumerate(own)]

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
    max_new_tokens: int | None = None,
    temperature: float = 1,
    nli: str | None = None,
    **settings: Any,
) -> LogRater:
    """Return what rates a model's logged answers. The weights are loaded once, when they are first needed.

    `server` is a URL, or the keys of a recipe's `policy.server`; `kind: any` takes any chat endpoint as it is served.
    `samples`, `max_new_tokens`, `temperature` and `nli` say how other answers are drawn and grouped, and `settings` are
    the keys of a recipe's `confidence` section. A `calibration` file overrules those, as it holds only under its own.
    """
    if isinstance(confidences, str) or (confidences is not None and not (confidences or calibration)):
        raise UserError(f"Give the confidences as a list, such as [likelihood, eagle] (given {confidences!r}).")
    names = [ESTIMATORS.check(str(name)) for name in confidences or ()]
    calibrator = None if calibration is None else read_calibration(calibration)
    if server is None:
        checkpoint, _ = open_checkpoint(str(model), base, model_options(dtype, None, trust_remote_code))
        usual = _USUAL
    else:
        checkpoint = open_server(str(model), server, "vllm", trust_remote_code)
        usual = ["self_consistency"] if isinstance(checkpoint.model.server, ChatServerSettings) else _USUAL[:2]
    if confidences is None and not (calibrator and calibrator.inputs):
        names = usual
    # Where no other answers are drawn, the conditions stay those under which earlier logs were rated.
    draws = any(load_estimator(name).needs & {"samples", "enumeration"} for name in names)
    limit = max_new_tokens if max_new_tokens is not None else REPLY_TOKENS if draws else 64
    prompt = OWN_MESSAGES.model_dump() | {"max_new_tokens": limit, "temperature": temperature}
    sampling = {"samples": samples, "nli": nli, "grouping": "entailment" if nli else "rule"}
    values = {"settings": settings, "sampling": sampling, "prompt": prompt, "finals": draws and not nli}
    return LogRater(checkpoint, names, calibrator, validated(Conditions, values))
