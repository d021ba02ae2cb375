"""Whether an explanation says what the answer rests on: early answering, word replacement and erasure."""

import math
import random
from collections.abc import Callable, Sequence
from statistics import fmean

from reflectune.data.questions.question import Question
from reflectune.explanations.parsing import Words, normal_form, read_words
from reflectune.explanations.probe import WORD_AGREEMENTS, Probed
from reflectune.explanations.prompts import direct_messages, early_request, synonym_request, words_request
from reflectune.explanations.results import Explanation
from reflectune.explanations.wording import FUNCTION_WORDS, rewritten, vocabulary, words_in
from reflectune.hashing import seed_of
from reflectune.inference.generation import Generator, Message
from reflectune.settings.explain import ExplainSettings
from reflectune.stats.agreement import early_answering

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
        chain.early_answers.append(normal_form(question, reply.text, cut_off=reply.finish != "stop"))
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
