"""Rate given answers with chosen confidences, and apply a calibration: what `confidence`, `ask` and `serve` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import BaseModel

from reflectune.common import UserError, digest
from reflectune.confidence.calibrator import Calibrator, Conditions, raw_confidences, system_digest
from reflectune.confidence.eagle import LOW_DIGIT_MASS
from reflectune.confidence.estimator import (
    BACKEND_NEEDS,
    Cache,
    Evidence,
    Item,
    Passes,
    Reflecting,
    gather_evidence,
    load_estimator,
    needs_of,
)
from reflectune.data.answers.finals import name_reply
from reflectune.data.question import Question
from reflectune.inference.chat_server import ChatServerSettings
from reflectune.inference.generation import Completion, Finish
from reflectune.inference.identity import adapter_digest, model_revision
from reflectune.inference.manager import ModelManager, ModelSource
from reflectune.settings.models import GeneratorSettings, NliSettings
from reflectune.settings.stages import ESTIMATORS, AnswerPrompt
from reflectune.summaries.grouping import READING_WORDING, Grouper, read_finals
from reflectune.summaries.shares import Share

REPLY_TOKENS = 512  # room for sentences and for a chain of reasoning, which has no final answer if it is cut off
OWN_MESSAGES = AnswerPrompt(instruction="", examples=False)  # adds nothing to a question's own chat
Stated = Sequence[Sequence[Share] | None] | None
Drawn = tuple[Mapping[Question, list[Completion]], Grouper]  # samples that a caller has drawn, and what has read them
Ending = tuple[Finish, int]  # how an answer ended, and the token limit that it was written under
_UNCALIBRATED = "The confidence is uncalibrated: it is no probability. A sweep or `reflectune calibrate` fits one."


@dataclass(frozen=True)
class RatedAnswer:
    """One answer's confidences. What could not be read is `None`."""

    values: dict[str, float | None]  # each raw confidence, and what a calibration makes of them
    confidence: float | None  # the calibration's own, or else the first that was asked for
    method: str
    calibrated: bool
    abstain: bool | None  # None without a threshold
    notes: list[str]


class FinalRecord(BaseModel):
    final: str


class Rater:
    """Rates answers that `source` gave under `prompt`."""

    def __init__(
        self,
        models: ModelManager,
        source: ModelSource,
        prompt: AnswerPrompt,
        confidences: Sequence[str] = (),
        calibrator: Calibrator | None = None,
        conditions: Conditions | None = None,
        reflecting: Reflecting | None = None,
    ) -> None:
        """`conditions` say how to measure where no calibrator does."""
        self._models, self._source, self._prompt, self._calibrator = models, source, prompt, calibrator
        self.conditions = calibrator or conditions or Conditions()
        self._reflecting = reflecting
        if calibrator:
            _check(calibrator, confidences, source, reflecting)
        self.names = list(dict.fromkeys([*confidences, *(calibrator.inputs if calibrator else ())]))
        self.estimators = [load_estimator(name) for name in self.names]
        self.needs = needs_of(self.estimators)

    def checked(self) -> Self:
        """Refuse a confidence that the source's server cannot give, which would load weights in its place."""
        for estimator in self.estimators if self._source.model.server else ():
            if estimator.needs & BACKEND_NEEDS - self._models.backend(self._source).supports:
                raise UserError(f"This server cannot give {estimator.name}; leave out that confidence, or the server.")
        return self

    def rate(
        self, items: Sequence[Item], stated: Stated = None, endings: Sequence[Ending] = (), drawn: Drawn | None = None
    ) -> list[RatedAnswer]:
        """Rate each question and answer. `stated` holds the shares of each question's summary, if `needs` has it."""
        return [self.judge(*row) for row in zip_longest(self.measure(items, stated, None, drawn), items, endings or ())]

    def measure(
        self, items: Sequence[Item], stated: Stated = None, cache: Cache | None = None, drawn: Drawn | None = None
    ) -> list[Evidence]:
        """Do the model's part of `rate`."""
        sampling, cached = self.conditions.sampling, cache or Cache()
        nli = _nli_manager(sampling.nli) if sampling.nli else self._models

        def read(batch: Sequence[Item]) -> list[FinalRecord]:
            return [FinalRecord(final=name) for name in read_finals(self._models.backend(self._source), batch)]

        def reads(pairs: list[Item]) -> list[str]:
            if sampling.reader == "rule":
                return [name_reply(*pair) for pair in pairs]
            return [one.final for one in cached("finals", FinalRecord, pairs, read, wording=READING_WORDING)]

        finals = self.conditions.finals or (self._reflecting and self._reflecting.finals)
        samples, grouper = drawn or (None, Grouper(sampling.grouping, nli.entailment, reads if finals else None))
        passes = Passes(
            self._models.backend(self._source, self.needs & BACKEND_NEEDS),
            self._prompt,
            self.conditions.settings,
            sampling,
            grouper,
            self.needs,
            cached,
            {question: shares for (question, _), shares in zip(items, stated or (), strict=False)},
            drawn=samples,
            reflecting=self._reflecting,
        )
        return gather_evidence(self.estimators, items, passes)

    def judge(self, evidence: Evidence, item: Item, ending: Ending | None = None) -> RatedAnswer:
        """Apply the calibration to what was measured about an answer."""
        calibrator = self._calibrator
        values = calibrator.confidences(evidence) if calibrator else raw_confidences(evidence, {})
        if calibrator and calibrator.inputs:
            eagle = calibrator.headline == "eagle"
            used, doubt = ["eagle"] if eagle else calibrator.inputs, _doubt(calibrator)
            confidence = values.get("eagle_calibrated" if eagle else "combined")
        else:
            used, doubt = self.names[:1], _UNCALIBRATED
            confidence = values[used[0]] if used else None
        notes = [doubt] if doubt and confidence is not None else []
        if used and not item[1].strip():
            notes.append("The model gave no answer, so there is no confidence.")
        elif unread := " and ".join(name for name in used if values.get(name) is None):
            notes.append(f"There is no confidence, since {unread} could not be read, as past the context length.")
        if evidence.digit_mass is not None and evidence.digit_mass < LOW_DIGIT_MASS:
            notes.append("The model seldom rates an answer with a digit, so EAGLE may be noise.")
        abstain = calibrator.abstention.abstains(confidence) if calibrator and calibrator.abstention else None
        calibrated = confidence is not None and not doubt
        if calibrator and (reason := self._outside(calibrator, item, ending)):
            calibrated, abstain = False, None if abstain is None else True
            notes.append(f"The confidence is not calibrated, since {reason}.")
        return RatedAnswer(values, confidence, " + ".join(used), calibrated, abstain, notes)

    def _outside(self, calibrator: Calibrator, item: Item, ending: Ending | None) -> str | None:
        """Say how an answer lies outside the conditions of the labelled ones, if it does."""
        fitted, asked = calibrator.prompt or self._prompt, self._prompt
        if (fitted.instruction, fitted.examples) != (asked.instruction, asked.examples):
            return "it was fitted under a run's answer prompt, and not under these messages alone"
        if calibrator.systems is not None and system_digest(item[0]) not in calibrator.systems:
            return "no labelled answer was given under this system prompt"
        if ending is None:
            return None
        # A log's answers count as whole. A sweep's were cut at its prompt's limit, and graded so.
        (finish, limit), own = ending, None if calibrator.prompt else self._prompt.max_new_tokens
        if finish == "length" and limit != own:
            return "the answer was cut off where the labelled ones were not"
        if own and limit > own and len(self._models.backend(self._source).states().chat.tokenize(item[1])) > own:
            return f"the labelled answers were cut off at {own} tokens, and this one is longer"
        return None


def identify(model: GeneratorSettings, adapter: Path | None) -> str:
    """Name a model and its adapter by their content, and a server, whose weights nobody can see, by its address."""
    revision = model.model if isinstance(model.server, ChatServerSettings) else model_revision(model)
    revision += f"+{adapter_digest(adapter)}" if adapter else ""
    if server := model.server:
        url = urlsplit(server.url)  # its user, password, path and query may all hold a secret
        served = digest(url.path.rstrip("/"), server.model, revision)
        return f"{served} on the {server.kind} server at {url.netloc.rpartition('@')[2]}"
    return revision


def _check(calibrator: Calibrator, named: Sequence[str], source: ModelSource, reflecting: Reflecting | None) -> None:
    for name in (name for name in calibrator.inputs if name not in ESTIMATORS):
        if name not in named:
            raise UserError(
                f"The calibration needs the plug-in {name!r}, and a file may not choose code to run; "
                "if you trust that code, name it among the confidences yourself."
            )
        if name in calibrator.plugins and calibrator.plugins[name] != ESTIMATORS.identity(name):
            raise UserError(f"{name} has changed since the calibration was fitted; rate and calibrate again.")
    if calibrator.model:
        _check_model(calibrator.model, source.model, source.adapter)
    if calibrator.reflector and calibrator.reflector != (reflecting and reflecting.identity):
        raise UserError("The calibration was fitted for another adapter; rate the log with this one, and calibrate.")


@cache  # once, since a server makes a rater for every batch
def _check_model(fitted_for: str, model: GeneratorSettings, adapter: Path | None) -> None:
    if fitted_for != (given := identify(model, adapter)):
        raise UserError(
            f"The calibration was fitted for another model, copy or server ({fitted_for:.80}) than {model.model} "
            f"({given}); use that one, or rate the log with this one and calibrate again."
        )


@cache
def _nli_manager(model: str) -> ModelManager:
    return ModelManager(NliSettings(model=model))


def _doubt(calibrator: Calibrator) -> str:
    """Say why the calibration's confidence cannot be called calibrated, if it cannot."""
    if calibrator.headline in calibrator.uninformative:
        return "The confidence is not calibrated: its map was no better than a constant on the labelled answers."
    eagle = calibrator.platt.get("eagle")
    if calibrator.headline == "eagle" and not (eagle and eagle.weights[0] > 0):
        return "EAGLE was no higher for right answers than for wrong ones when it was calibrated."
    return ""
