"""Reference explanations, and their agreement with sampled ones and with those of paraphrases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Generic, TypeVar

from reflectune.data.questions.question import Question
from reflectune.explanations.paraphrases import Entails
from reflectune.explanations.parsing import Chain, Words, read_chain, read_words
from reflectune.explanations.prompts import CHAIN_START, WORDS_START, chain_request, words_request
from reflectune.explanations.results import ChainReference, Explanation, Paraphrases, Probes, WordsReference
from reflectune.explanations.wording import vocabulary
from reflectune.hashing import seed_of
from reflectune.inference.generation import Completion, Generator, Request
from reflectune.settings.explain import ExplainSettings
from reflectune.stats.agreement import chain_agreement, entailing_steps, feature_agreement, rank_agreement

P = TypeVar("P", Words, Chain)
WORD_AGREEMENTS = {"": rank_agreement, "_feature": feature_agreement}  # by the ending of their figures' names


@dataclass
class Probed(Generic[P]):
    """One kind of explanation of one question, as read. None stands for one that could not be read."""

    question: Question
    text: str
    reference: P | None
    samples: list[P | None]
    paraphrased: list[P | None] = field(default_factory=list)


@dataclass(frozen=True)
class Prober(Generic[P]):
    """Asks for one kind of explanation. Each method puts all of its prompts into one call."""

    name: str
    request: Callable[[Question, ExplainSettings, Sequence[int | None]], Request]
    read: Callable[[Completion], P | None]

    def begin(
        self, generator: Generator, questions: Sequence[Question], settings: ExplainSettings, seed: int
    ) -> list[Probed[P]]:
        """Draw each question's greedy reference and its samples, from one encoding of the prompt."""
        if self.name not in settings.kinds:
            return []
        requests = []
        for question in questions:
            requests.append(self.request(question, settings, _seeds(seed, question, self.name, settings.samples)))
        probed: list[Probed[P]] = []
        for question, replies in zip(questions, generator.generate(requests), strict=True):
            reference = self.read(replies[0])
            if isinstance(reference, Words) and not set(reference.words[: settings.top_k]) & set(vocabulary(question)):
                reference = None  # a list, but not of this question's words
            probed.append(Probed(question, replies[0].text, reference, [self.read(reply) for reply in replies[1:]]))
        return probed

    def add_paraphrased(
        self,
        generator: Generator,
        probed: Sequence[Probed[P]],
        paraphrases: dict[str, Paraphrases],
        settings: ExplainSettings,
    ) -> None:
        """Add the greedy explanations of the paraphrases, wherever there is a reference to compare them with."""
        asked = [(one, text) for one in probed if one.reference for text in paraphrases[one.question.key].kept]
        requests = [self.request(replace(one.question, question=text), settings, [None]) for one, text in asked]
        for (one, _), (reply,) in zip(asked, generator.generate(requests), strict=True):
            one.paraphrased.append(self.read(reply))


WORDS = Prober("words", words_request, read_words)
CHAIN = Prober("chain", chain_request, read_chain)


def explain_one(
    generator: Generator, entails: Entails, question: Question, settings: ExplainSettings, seed: int = 0
) -> Explanation:
    """Return a question's reference explanations, with verbalized confidence and model probing."""
    found = {question.key: Explanation(question=question.text, set=question.set)}
    score_words(WORDS.begin(generator, [question], settings, seed), found, settings.top_k)
    score_chains(CHAIN.begin(generator, [question], settings, seed), found, entails)
    return found[question.key]


def score_words(probed: Sequence[Probed[Words]], found: dict[str, Explanation], k: int) -> None:
    """Write each question's important words and their confidences into `found`."""
    for one in probed:
        result, reference = found[one.question.key], one.reference
        result.words = WordsReference(text=f"{WORDS_START} {one.text}")
        result.figures["words_readable"] = float(reference is not None)
        result.figures["words_verbalized"] = reference.confidence if reference else None
        for name, others in (("sample", one.paraphrased), ("model", one.samples)):
            for ending, agreement in WORD_AGREEMENTS.items():
                scores = [agreement(reference.words, other.words, k) for other in others if reference and other]
                result.figures[f"words_{name}_probing{ending}"] = _mean(scores)
        if reference:
            result.words.readable, result.words.answer, result.words.words = True, reference.answer, reference.words[:k]
            result.words.samples, result.words.paraphrased = _count(one.samples), _count(one.paraphrased)


def score_chains(probed: Sequence[Probed[Chain]], found: dict[str, Explanation], entails: Entails) -> None:
    """Write each question's steps and their confidences into `found`. Each distinct pair of steps is judged once."""
    pairs = list(
        dict.fromkeys(
            (step.text, theirs.text)
            for one in probed
            for other in (*one.samples, *one.paraphrased)
            if one.reference and other
            for step in one.reference.steps
            for theirs in other.steps
        )
    )
    probability = dict(zip(pairs, entails(pairs) if pairs else [], strict=True))
    for one in probed:
        result, reference = found[one.question.key], one.reference
        result.chain = ChainReference(text=f"{CHAIN_START} {one.text}")
        result.figures["chain_readable"] = float(reference is not None)
        result.figures["chain_verbalized"] = reference.confidence if reference else None
        matched = []  # [other chains, reference steps]
        for name, others in (("sample", one.paraphrased), ("model", one.samples)):
            matrices = [
                [[probability[step.text, theirs.text] for theirs in other.steps] for step in reference.steps]
                for other in others
                if reference and other
            ]
            result.figures[f"chain_{name}_probing"] = _mean([chain_agreement(matrix) for matrix in matrices])
            matched += [entailing_steps(matrix) for matrix in matrices]
        if reference:
            result.chain.readable, result.chain.answer = True, reference.answer
            result.chain.samples, result.chain.paraphrased = _count(one.samples), _count(one.paraphrased)
            result.chain.steps = [
                step.model_copy(update={"agreement": _mean([flags[index] for flags in matched])})
                for index, step in enumerate(reference.steps)
            ]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _count(others: Sequence[object]) -> Probes:
    return Probes(asked=len(others), read=sum(other is not None for other in others))


def _seeds(seed: int, question: Question, kind: str, samples: int) -> list[int | None]:
    return [None, *(seed_of(seed, question.key, kind, index) for index in range(samples))]
