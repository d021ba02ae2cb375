"""Load an adapter and ask it: its one-pass summary, its answer, and how likely that answer is to be right."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reflectune.confidence.calibrator import Calibrator, Evidence
from reflectune.confidence.eagle import LOW_DIGIT_MASS, Rating, eagle_confidence, p_true, rate
from reflectune.confidence.likelihood import likelihood
from reflectune.data.questions.question import OPTION_LETTERS, Question
from reflectune.errors import UserError
from reflectune.explanations.probe import explain_one
from reflectune.explanations.results import Explanation
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Completion, Request
from reflectune.inference.hub import local_folder
from reflectune.inference.identity import model_revision
from reflectune.inference.loading import LanguageModel
from reflectune.inference.logprobs import answer_logprobs
from reflectune.inference.manager import ModelManager
from reflectune.inference.sampler import Sampler
from reflectune.settings.confidence import ConfidenceSettings
from reflectune.settings.explain import ExplainSettings
from reflectune.settings.models import GeneratorSettings, NliSettings
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.store.atomic import read_json
from reflectune.store.checkpoints import CALIBRATION_FILE, USAGE_FILE, AdapterMetadata, Checkpoint, read_usage
from reflectune.store.portable import is_commit, read_calibrator, readable
from reflectune.summaries.prompts import answer_messages, summary_messages
from reflectune.summaries.shares import Share
from reflectune.summaries.strategies import read_summary

log = logging.getLogger(__name__)

_BATCH = 16
_HOW_TO_RUN = {"thinking", "thinking_tokens", "dtype"}  # of a usage file, which never turns on remote code
_PROBLEMS = {
    "too_long": "The question and its passages exceed the model's window; shorten them.",
    "cut_off": "The summary was cut off at its token limit.",
    "empty": "The summary is empty.",
    "unreadable": "The summary does not state shares that can be read.",
}


@dataclass(frozen=True)
class Reply:
    """What a model says about one question. A figure that could not be read is `None`."""

    question: str
    summary: str
    shares: list[Share] | None  # None for prose, and for a summary that cannot be read
    answer: str  # the greedy one, which the confidences are about
    confidence: float | None  # EAGLE, after the saved Platt map if `calibrated`
    calibrated: bool
    eagle: float | None  # before that map
    combined: float | None  # the saved fit of EAGLE, likelihood and P(true), where there is one
    notes: list[str]  # reasons to doubt the above, in words
    explanation: Explanation | None = None


class Reflector:
    """A loaded model, with the prompts that it was trained on and the calibration that was fitted for it."""

    def __init__(self, checkpoint: Checkpoint, calibrator: Calibrator | None) -> None:
        usage, model = checkpoint.usage, checkpoint.model
        self._answer_prompt = usage.answer if usage else AnswerPrompt()
        self._summary_prompt = usage.summary if usage else SummaryPrompt()
        self._calibrator = calibrator
        self._settings = calibrator.settings if calibrator else ConfidenceSettings()
        self._models = ModelManager(NliSettings())
        self._writer = self._models.writer(checkpoint)
        self._lm = self._models.model(model, checkpoint.adapter, thinking=model.thinking)

    def ask(self, question: str, *, context: str = "", choices: Sequence[str] = (), explain: bool = False) -> Reply:
        """Ask one question, after any passages in `context`."""
        if not question.strip():
            raise UserError("The question is empty; give some text.")
        if isinstance(choices, str) or len(choices) > len(OPTION_LETTERS):
            raise UserError(f"Give the choices as a list of at most {len(OPTION_LETTERS)} texts.")
        asked = Question(question, context=context, choices=tuple(choices), format="choice" if choices else "short")
        return next(self.ask_each([asked], explain=explain))

    def ask_each(self, questions: Sequence[Question], *, explain: bool = False) -> Iterator[Reply]:
        """Ask many questions, in batches, and yield the replies in order."""
        for start in range(0, len(questions), _BATCH):
            batch = questions[start : start + _BATCH]
            for question, reply in zip(batch, self._replies(batch), strict=True):
                yield replace(reply, explanation=self._explain(question)) if explain else reply

    def _explain(self, question: Question) -> Explanation:
        lm = LanguageModel(self._lm.model, Chat(self._lm.chat.tokenizer))  # a pre-filled reply has no room for thinking
        return explain_one(Sampler(lm), self._models.entailment, question, ExplainSettings())

    def _replies(self, questions: Sequence[Question]) -> Iterator[Reply]:
        summing, answering = self._summary_prompt, self._answer_prompt
        prompts = [answer_messages(question, answering) for question in questions]
        requests = [Request(summary_messages(one, summing), [None], summing.max_new_tokens) for one in questions]
        requests += [Request(prompt, [None], answering.max_new_tokens) for prompt in prompts]
        written = [reply for (reply,) in self._writer.generate(requests)]
        summaries, answers = written[: len(questions)], written[len(questions) :]

        pairs = [(one.text_with_context, answer.text) for one, answer in zip(questions, answers, strict=True)]
        ratings = rate(self._lm, pairs, self._settings.eagle)
        evidence = [
            Evidence({"eagle": eagle_confidence(one, self._settings.eagle) if one else None}) for one in ratings
        ]
        if self._calibrator and self._calibrator.combined:
            logprobs = answer_logprobs(self._lm, prompts, [answer.text for answer in answers])
            for one, own, verdict in zip(evidence, logprobs, p_true(self._lm, pairs, self._settings), strict=True):
                one.raw |= {"likelihood": likelihood(own), "p_true": verdict}
        return map(self._reply, questions, summaries, answers, ratings, evidence)

    def _reply(
        self, question: Question, summary: Completion, answer: Completion, rating: Rating | None, evidence: Evidence
    ) -> Reply:
        shares, problem = read_summary(summary, self._summary_prompt.style)
        notes = [_PROBLEMS[problem]] if problem else []
        raw = evidence.raw if answer.text else {}
        platt = self._calibrator.platt.get("eagle") if self._calibrator else None
        eagle = raw.get("eagle")
        if answer.finish == "length":
            notes.append("The answer was cut off at its token limit.")
        if rating is None or answer.finish == "too_long":
            notes += [] if problem == "too_long" else [_PROBLEMS["too_long"]]
        elif eagle is None:
            notes.append("The model gave no answer, so there is no confidence.")
        elif platt is None:
            notes.append("The confidence is uncalibrated: it is no probability. A sweep on graded questions fits one.")
        elif platt.weights[0] <= 0:
            notes.append("EAGLE was no higher for right answers than for wrong ones when it was calibrated.")
        if rating and eagle is not None and rating.digit_mass < LOW_DIGIT_MASS:
            notes.append("The model seldom rates an answer with a digit, so EAGLE may be noise.")
        return Reply(
            question=question.text,
            summary=summary.text,
            shares=shares,
            answer=answer.text,
            confidence=platt([eagle]) if platt else eagle,
            calibrated=platt is not None and eagle is not None,
            eagle=eagle,
            combined=self._calibrator.confidences(Evidence(raw)).get("combined") if self._calibrator else None,
            notes=notes,
        )


def load(adapter: str | Path, *, base: str | Path | None = None, trust_remote_code: bool = False) -> Reflector:
    """Load an adapter or a full model from a folder or the Hub. `base` says where an adapter's base model is."""
    folder = local_folder(str(adapter))
    if (folder / "final" / "adapter_config.json").is_file():
        folder /= "final"
    with readable(folder / USAGE_FILE):
        usage = read_usage(folder)
    calibrator = read_calibrator(folder / CALIBRATION_FILE)
    saved = usage.model_dump(include=_HOW_TO_RUN) if usage else {}
    model = GeneratorSettings(model=str(folder), trust_remote_code=trust_remote_code, **saved)
    is_adapter = (folder / "adapter_config.json").is_file()
    if is_adapter:
        model, same = _base_of(folder, usage, base, model)
        if not same:
            log.warning("%s is not the base that the adapter was trained on, so no calibration is used.", model.model)
            calibrator = None
    elif not (folder / "config.json").is_file():
        raise UserError(f"{adapter} holds no adapter and no model; give a folder such as RUN/adapters/main/dpo.")
    elif base is not None:
        raise UserError(f"{adapter} is a full model and needs no base; leave out --base.")
    if usage is None:
        log.warning("%s has no %s, so it is asked with the default prompts.", adapter, USAGE_FILE)
    return Reflector(Checkpoint(str(adapter), model, folder, is_adapter), calibrator)


def _base_of(
    folder: Path, usage: AdapterMetadata | None, given: str | Path | None, model: GeneratorSettings
) -> tuple[GeneratorSettings, bool]:
    """Return the base model to load, and False where it is known to differ from the one that was trained on."""
    if usage is None:
        with readable(folder / "adapter_config.json"):
            config = read_json(folder / "adapter_config.json")
            named, revision = config.get("base_model_name_or_path"), config.get("revision")
    else:
        named, revision = usage.base_model, usage.base_revision
    # A local base is known by a digest of its files, which no Hub knows as a revision.
    was_local = usage is not None and not is_commit(usage.base_revision)
    name = str(given or named or "")
    if name and Path(name).expanduser().is_dir():
        model = model.model_copy(update={"model": str(Path(name).expanduser())})
        same = not was_local or model_revision(model) == revision
        if not same and given is None:
            raise UserError(f"{name} has changed since the adapter was trained; give the original model as --base.")
        return model, same
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1 or (was_local and "/" not in name):
        raise UserError(f"Cannot find the adapter's base model {name!r}; give its folder or Hub id as --base.")
    pinned = revision if name == named and not was_local else None
    return model.model_copy(update={"model": name, "revision": pinned}), name == named or usage is None or was_local
