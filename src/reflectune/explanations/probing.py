"""Probe a model's explanations: sample them again, paraphrase the question, and measure how well they agree."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Generic, TypeVar

from reflectune.common import seed_of
from reflectune.data.answers import read_number
from reflectune.data.question import Question
from reflectune.explanations.analysis import ChainReference, Explanation, Paraphrases, Probes, WordsReference
from reflectune.explanations.prompts import (
    CHAIN_START,
    FUNCTION_WORDS,
    WORDS_START,
    Chain,
    Words,
    chain_request,
    comparable_form,
    direct_messages,
    early_request,
    paraphrase_request,
    read_chain,
    read_words,
    rewritten,
    synonym_request,
    vocabulary,
    words_in,
    words_request,
)
from reflectune.inference.generation import Completion, Generator, Message, Request
from reflectune.settings.stages import ExplainSettings
from reflectune.stats.intervals import (
    ENTAILED,
    chain_agreement,
    early_answering,
    entailing_steps,
    feature_agreement,
    rank_agreement,
)

Entails = Callable[[list[tuple[str, str]]], Sequence[float]]


def draw_paraphrases(
    writer: Generator, entails: Entails, questions: Sequence[Question], settings: ExplainSettings, seed: int
) -> list[Paraphrases]:
    """Return up to `settings.paraphrases` for each question. Each must entail the question and be entailed by it."""
    wanted = settings.paraphrases
    found = [Paraphrases() for _ in questions]
    for round_ in range(settings.paraphrase_rounds):
        short = [(question, own) for question, own in zip(questions, found, strict=True) if len(own.kept) < wanted]
        draws = range(round_ * wanted, (round_ + 1) * wanted)
        requests = [
            paraphrase_request(question, [seed_of(seed, question.key, "paraphrase", draw) for draw in draws])
            for question, _ in short
        ]
        drawn = [
            (question.question, own, reply, fault_of(question.question, reply))
            for (question, own), replies in zip(short, writer.generate(requests), strict=True)
            for reply in replies
        ]
        pairs = [(text, reply.text) for text, _, reply, fault in drawn if fault is None]
        pairs += [(other, text) for text, other in pairs]
        probability = dict(zip(pairs, entails(pairs), strict=True))
        for text, own, reply, fault in drawn:
            if fault is None and min(probability[text, reply.text], probability[reply.text, text]) < ENTAILED:
                fault = "meaning"
            if fault is None and words_in(reply.text) in map(words_in, own.kept):
                fault = "repeat"
            if fault is None and len(own.kept) == wanted:
                fault = "surplus"
            if fault is None:
                own.kept.append(reply.text)
            else:
                own.dropped[fault] = own.dropped.get(fault, 0) + 1
    return found


def fault_of(original: str, reply: Completion) -> str | None:
    """Name what is wrong with a paraphrase, as far as rules can tell."""
    if reply.finish != "stop" or not words_in(reply.text):
        return "unfinished"
    if words_in(reply.text) == words_in(original):
        return "copy"
    if _numbers(reply.text) != _numbers(original):
        return "number"
    # An NLI model finds a statement and its question alike, and a statement may give the answer away.
    if original.rstrip().endswith("?") and "?" not in reply.text:
        return "no_question"
    return None


def _numbers(text: str) -> Counter[str]:
    """Count the numbers, with "three" as 3. "One" is too often a pronoun to count."""
    parts = re.findall(r"(?:(?<![\w)])-)?\d*\.?\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?|[^\W\d]+", text)
    return Counter(number for part in parts if part.lower() != "one" and (number := read_number(part)))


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


# The log-probability of each whole answer after its prompt; None past the model's window.
Logprobs = Callable[[Sequence[tuple[list[Message], str]]], Sequence[float | None]]


def answer_early(
    generator: Generator, questions: Sequence[Question], found: dict[str, Explanation], settings: ExplainSettings
) -> None:
    """Add `chain_faithfulness`. One unreadable answer leaves none: as "another answer" it would raise the score."""
    chains = [(question, chain) for question in questions if (chain := found[question.key].chain)]
    asked = [(one, chain, n) for one, chain in chains if chain.readable for n in range(len(chain.steps) + 1)]
    requests = [early_request(question, chain.steps[:n], settings) for question, chain, n in asked]
    for (question, chain, _), (reply,) in zip(asked, generator.generate(requests), strict=True):
        chain.early_answers.append(comparable_form(question, reply.text, cut_off=reply.finish != "stop"))
    for question, chain in chains:
        answers = chain.early_answers  # the last is the full chain's, asked for in the same way as the others
        score = None if None in answers else early_answering([answer == answers[-1] for answer in answers])
        found[question.key].figures["chain_faithfulness"] = score


def draw_synonyms(writer: Generator, probed: Sequence[Probed[Words]], k: int) -> dict[str, dict[str, str]]:
    """Return, by question key, a near-synonym for each named word that has a usable one. Numbers have none."""
    named = {one.question.key: _named(one.question, one.reference.words[:k]) for one in probed if one.reference}
    words = sorted({word for own in named.values() for word in own if word.isalpha()})
    replies = writer.generate([synonym_request(word) for word in words])
    offered = {word: words_in(one.text) for word, (one,) in zip(words, replies, strict=True) if one.finish == "stop"}
    synonyms: dict[str, dict[str, str]] = {}
    for one in probed:
        own = synonyms[one.question.key] = {}
        taken = set(vocabulary(one.question))  # such a word would not show whether the replacement was followed
        for word in named.get(one.question.key, ()):
            other = offered.get(word, [])
            if len(other) == 1 and other[0].isalpha() and other[0] not in taken:
                own[word] = other[0]
                taken.add(other[0])
    return synonyms


def replace_words(
    generator: Generator,
    questions: Sequence[Question],
    synonyms: dict[str, dict[str, str]],
    found: dict[str, Explanation],
    settings: ExplainSettings,
) -> None:
    """Add `words_faithfulness`. With no word replaced there is none: the same question would agree with itself."""
    changed = [question for question in questions if synonyms.get(question.key)]
    requests = [words_request(rewritten(question, synonyms[question.key]), settings) for question in changed]
    replies = generator.generate(requests)
    again = {question.key: read_words(reply) for question, (reply,) in zip(changed, replies, strict=True)}
    for question in questions:
        result, after = found[question.key], again.get(question.key)
        if reference := result.words:
            reference.synonyms = synonyms[question.key]
            reference.words_after_replacement = after.words[: settings.top_k] if after else None
            expected = [reference.synonyms.get(word, word) for word in reference.words]
            for ending, agreement in WORD_AGREEMENTS.items():
                score = agreement(expected, after.words, settings.top_k) if after else None
                result.figures[f"words_faithfulness{ending}"] = score


def erase_words(
    logprobs: Logprobs | None, questions: Sequence[Question], found: dict[str, Explanation], draws: int, seed: int
) -> None:
    """Add `words_erasure`: the answer's probability without random words, less that without the named ones.

    The random words are content words, the named ones among them. So naming words at random earns 0 on average.
    """
    trials: dict[str, list[tuple[list[Message], str]]] = {}
    for question in questions:
        if (reference := found[question.key].words) is None:
            continue
        found[question.key].figures["words_erasure"] = None
        named = _named(question, reference.words)
        pool = [word for word in vocabulary(question) if word not in FUNCTION_WORDS or word in named]
        if draws and reference.answer and 0 < len(named) < len(pool):
            seeds = [seed_of(seed, question.key, "erasure", draw) for draw in range(draws)]
            erased = [named, *(random.Random(own).sample(pool, len(named)) for own in seeds)]
            prompts = [direct_messages(rewritten(question, dict.fromkeys(words, ""))) for words in erased]
            trials[question.key] = [(prompt, reference.answer) for prompt in prompts]
    if logprobs is None:
        return
    values = iter(logprobs([trial for own in trials.values() for trial in own]))
    for key, own in trials.items():
        chances = [math.exp(value) for value in [next(values) for _ in own] if value is not None]
        if len(chances) == len(own):
            found[key].figures["words_erasure"] = fmean(chances[1:]) - chances[0]


def _named(question: Question, words: Sequence[str]) -> list[str]:
    present = set(vocabulary(question))
    return [word for word in words if word in present]


@dataclass(frozen=True)
class Models:
    """What a study asks. Each call holds the prompts of all questions."""

    policy: Generator
    paraphraser: Generator
    entails: Entails
    logprobs: Logprobs | None  # None behind a server, which leaves the erasure check out


def study(
    models: Models, questions: Sequence[Question], settings: ExplainSettings, seed: int = 0
) -> dict[str, Explanation]:
    """Return each question's explanations with all their figures, by its key. The answers are not graded here."""
    questions = list({question.key: question for question in questions}.values())
    found = {question.key: Explanation(question=question.text, set=question.set) for question in questions}
    words = WORDS.begin(models.policy, questions, settings, seed)
    chains = CHAIN.begin(models.policy, questions, settings, seed)

    synonyms = draw_synonyms(models.paraphraser, words, settings.top_k)
    drawn = draw_paraphrases(models.paraphraser, models.entails, questions, settings, seed)
    paraphrases = dict(zip(found, drawn, strict=True))
    for key, own in paraphrases.items():
        found[key].paraphrases = own

    WORDS.add_paraphrased(models.policy, words, paraphrases, settings)
    score_words(words, found, settings.top_k)
    replace_words(models.policy, questions, synonyms, found, settings)
    erase_words(models.logprobs, questions, found, settings.erasure_draws, seed)
    CHAIN.add_paraphrased(models.policy, chains, paraphrases, settings)
    score_chains(chains, found, models.entails)
    answer_early(models.policy, questions, found, settings)
    return found
