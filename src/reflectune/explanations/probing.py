"""Probe a model's explanations: sample them again, paraphrase the question, and measure how well they agree.

Each step puts the prompts of all questions into one call. A figure that cannot be had stays None.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any

from reflectune.common import seed_of
from reflectune.data.answers import read_number
from reflectune.data.question import Question
from reflectune.explanations import prompts
from reflectune.explanations.analysis import ChainReference, Explanation, Paraphrases, Probes, WordsReference
from reflectune.explanations.prompts import rewritten, vocabulary, words_in
from reflectune.inference.generation import Completion, Generator, Message
from reflectune.settings.stages import ExplainSettings
from reflectune.stats import intervals as stats

Entails = Callable[[list[tuple[str, str]]], Sequence[float]]
# The log-probability of each whole answer after its prompt; None past the model's window.
Logprobs = Callable[[Sequence[tuple[list[Message], str]]], Sequence[float | None]]
Found = dict[str, Explanation]  # by a question's key

_KINDS: dict[str, tuple[Any, Any, Any, str]] = {  # how each is asked for, read and recorded, and how it starts
    "words": (prompts.words_request, prompts.read_words, WordsReference, prompts.WORDS_START),
    "chain": (prompts.chain_request, prompts.read_chain, ChainReference, prompts.CHAIN_START),
}
_WORD_AGREEMENTS = {"": stats.rank_agreement, "_feature": stats.feature_agreement}  # by the ending of a figure's name


@dataclass(frozen=True)
class Models:
    policy: Generator
    paraphraser: Generator
    entails: Entails
    logprobs: Logprobs | None  # None behind a server, which leaves the erasure check out


@dataclass
class _Probed:
    """One kind of explanation of one question, as `Words` or as `Chain`s. None stands for one that is unreadable."""

    question: Question
    result: Any  # its `Explanation`
    text: str
    reference: Any
    samples: list[Any]
    paraphrased: list[Any] = field(default_factory=list)

    def readable_probes(self) -> dict[str, list[Any]]:
        probes = {"sample": self.paraphrased, "model": self.samples}
        return {name: [one for one in others if one and self.reference] for name, others in probes.items()}


def study(models: Models, questions: Sequence[Question], settings: ExplainSettings, seed: int = 0) -> Found:
    """Return each question's explanations with all their figures. The answers are not graded here."""
    questions = list({question.key: question for question in questions}.values())
    drawn = draw_paraphrases(models.paraphraser, models.entails, questions, settings, seed)
    found = {
        question.key: Explanation(question=question.text, set=question.set, paraphrases=paraphrases)
        for question, paraphrases in zip(questions, drawn, strict=True)
    }
    words = _probe(models.policy, "words", questions, found, settings, seed)
    _score_words(words, settings.top_k)
    _replace_words(models, words, settings)
    _erase_words(models.logprobs, words, settings.erasure_draws, seed)
    chains = _probe(models.policy, "chain", questions, found, settings, seed)
    _score_chains(chains, models.entails)
    _answer_early(models.policy, chains, settings)
    return found


def explain_one(
    generator: Generator, entails: Entails, question: Question, settings: ExplainSettings, seed: int = 0
) -> Explanation:
    """Return a question's reference explanations, with verbalized confidence and model probing."""
    found = {question.key: Explanation(question=question.text, set=question.set)}
    _score_words(_probe(generator, "words", [question], found, settings, seed), settings.top_k)
    _score_chains(_probe(generator, "chain", [question], found, settings, seed), entails)
    return found[question.key]


def draw_paraphrases(
    writer: Generator, entails: Entails, questions: Sequence[Question], settings: ExplainSettings, seed: int
) -> list[Paraphrases]:
    """Return up to `settings.paraphrases` for each question. Each must entail the question and be entailed by it."""
    wanted = settings.paraphrases
    found = [Paraphrases() for _ in questions]
    for round_ in range(settings.paraphrase_rounds):
        short = [(question, own) for question, own in zip(questions, found, strict=True) if len(own.kept) < wanted]
        draws = range(round_ * wanted, (round_ + 1) * wanted)
        seeds = [[seed_of(seed, question.key, "paraphrase", draw) for draw in draws] for question, _ in short]
        requests = [prompts.paraphrase_request(one, own) for (one, _), own in zip(short, seeds, strict=True)]
        drawn = [
            (question.question, own, reply, fault_of(question.question, reply))
            for (question, own), replies in zip(short, writer.generate(requests), strict=True)
            for reply in replies
        ]
        pairs = [(text, reply.text) for text, _, reply, fault in drawn if fault is None]
        pairs += [(other, text) for text, other in pairs]
        probability = dict(zip(pairs, entails(pairs), strict=True))
        for text, own, reply, fault in drawn:
            if fault is None and min(probability[text, reply.text], probability[reply.text, text]) < stats.ENTAILED:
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


def _probe(
    generator: Generator, kind: str, questions: Sequence[Question], found: Found, settings: ExplainSettings, seed: int
) -> list[_Probed]:
    """Draw each question's greedy reference and its samples, and then the greedy explanations of its paraphrases."""
    if kind not in settings.kinds:
        return []
    (request, read, schema, start), draws, probed = _KINDS[kind], range(settings.samples), []
    requests = [request(one, settings, [None, *(seed_of(seed, one.key, kind, n) for n in draws)]) for one in questions]
    for question, replies in zip(questions, generator.generate(requests), strict=True):
        reference, *samples = map(read, replies)
        if kind == "words" and reference and not _named(question, reference.words[: settings.top_k]):
            reference = None  # a list, but not of this question's words
        probed.append(_Probed(question, found[question.key], replies[0].text, reference, samples))
    if asked := [(one, text) for one in probed if one.reference for text in one.result.paraphrases.kept]:
        requests = [request(replace(one.question, question=text), settings) for one, text in asked]
        for (one, _), (reply,) in zip(asked, generator.generate(requests), strict=True):
            one.paraphrased.append(read(reply))
    for one in probed:
        setattr(one.result, kind, record := schema(text=f"{start} {one.text}"))
        one.result.figures[f"{kind}_readable"] = float(one.reference is not None)
        one.result.figures[f"{kind}_verbalized"] = one.reference and one.reference.confidence
        if one.reference:
            record.readable, record.answer = True, one.reference.answer
            record.samples = Probes(asked=len(one.samples), read=sum(map(bool, one.samples)))
            record.paraphrased = Probes(asked=len(one.paraphrased), read=sum(map(bool, one.paraphrased)))
    return probed


def _score_words(probed: Sequence[_Probed], k: int) -> None:
    for one in probed:
        one.result.words.words = one.reference.words[:k] if one.reference else []
        for name, others in one.readable_probes().items():
            for ending, agreement in _WORD_AGREEMENTS.items():
                scores = [agreement(one.reference.words, other.words, k) for other in others]
                one.result.figures[f"words_{name}_probing{ending}"] = _mean(scores)


def _score_chains(probed: Sequence[_Probed], entails: Entails) -> None:
    """Each distinct pair of steps is judged once."""
    compared = [(one.reference, other) for one in probed for own in one.readable_probes().values() for other in own]
    pairs = list({(a.text, b.text): None for ours, theirs in compared for a in ours.steps for b in theirs.steps})
    probability = dict(zip(pairs, entails(pairs) if pairs else [], strict=True))
    for one in probed:
        steps = one.reference.steps if one.reference else []
        matched: list[list[bool]] = []  # [other chains, steps]
        for name, others in one.readable_probes().items():
            matrices = [[[probability[a.text, b.text] for b in other.steps] for a in steps] for other in others]
            one.result.figures[f"chain_{name}_probing"] = _mean([stats.chain_agreement(own) for own in matrices])
            matched += map(stats.entailing_steps, matrices)
        for index, step in enumerate(steps):
            step.agreement = _mean([flags[index] for flags in matched])
        one.result.chain.steps = steps


def _answer_early(generator: Generator, probed: Sequence[_Probed], settings: ExplainSettings) -> None:
    """Add `chain_faithfulness`. One unreadable answer leaves none: as "another answer" it would raise the score."""
    asked = [(one, n) for one in probed if one.reference for n in range(len(one.reference.steps) + 1)]
    requests = [prompts.early_request(one.question, one.reference.steps[:n], settings) for one, n in asked]
    for (one, _), (reply,) in zip(asked, generator.generate(requests), strict=True):
        answer = prompts.comparable_form(one.question, reply.text, cut_off=reply.finish != "stop")
        one.result.chain.early_answers.append(answer)
    for one in probed:
        answers = one.result.chain.early_answers  # the last is the full chain's, asked for as the others are
        score = None if None in answers else stats.early_answering([answer == answers[-1] for answer in answers])
        one.result.figures["chain_faithfulness"] = score


def _replace_words(models: Models, probed: Sequence[_Probed], settings: ExplainSettings) -> None:
    """Add `words_faithfulness`. With no word replaced there is none: the same question would agree with itself."""
    words = sorted({word for one in probed for word in _named(one.question, one.result.words.words) if word.isalpha()})
    replies = models.paraphraser.generate([prompts.synonym_request(word) for word in words])
    offered = {word: words_in(one.text) for word, (one,) in zip(words, replies, strict=True) if one.finish == "stop"}
    for one in probed:
        one.result.figures |= {f"words_faithfulness{ending}": None for ending in _WORD_AGREEMENTS}
        taken = set(vocabulary(one.question))  # such a word would not show whether the replacement was followed
        for word in _named(one.question, one.result.words.words):
            if len(other := offered.get(word, [])) == 1 and other[0].isalpha() and other[0] not in taken:
                one.result.words.synonyms[word] = other[0]
                taken.add(other[0])
    changed = [one for one in probed if one.result.words.synonyms]
    requests = [prompts.words_request(rewritten(one.question, one.result.words.synonyms), settings) for one in changed]
    for one, (reply,) in zip(changed, models.policy.generate(requests), strict=True):
        if after := prompts.read_words(reply):
            record = one.result.words
            record.words_after_replacement = after.words[: settings.top_k]
            expected = [record.synonyms.get(word, word) for word in record.words]
            for ending, agreement in _WORD_AGREEMENTS.items():
                one.result.figures[f"words_faithfulness{ending}"] = agreement(expected, after.words, settings.top_k)


def _erase_words(logprobs: Logprobs | None, probed: Sequence[_Probed], draws: int, seed: int) -> None:
    """Add `words_erasure`: the answer's probability without random words, less that without the named ones.

    The random words are content words, the named ones among them. So naming words at random earns 0 on average.
    """
    tried, trials = [], []
    for one in probed:
        one.result.figures["words_erasure"] = None
        named = _named(one.question, one.result.words.words)
        pool = [word for word in vocabulary(one.question) if word not in prompts.FUNCTION_WORDS or word in named]
        if draws and (answer := one.result.words.answer) and 0 < len(named) < len(pool):
            streams = [random.Random(seed_of(seed, one.question.key, "erasure", draw)) for draw in range(draws)]
            for erased in (named, *(stream.sample(pool, len(named)) for stream in streams)):
                trials.append((prompts.direct_messages(rewritten(one.question, dict.fromkeys(erased, ""))), answer))
            tried.append(one)
    if logprobs is not None:
        values = iter(logprobs(trials))
        for one in tried:
            chances = [math.exp(value) for value in islice(values, draws + 1) if value is not None]
            if len(chances) > draws:
                one.result.figures["words_erasure"] = fmean(chances[1:]) - chances[0]


def _named(question: Question, words: Sequence[str]) -> list[str]:
    present = set(vocabulary(question))
    return [word for word in words if word in present]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
