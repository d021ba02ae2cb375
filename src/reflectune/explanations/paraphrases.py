"""Draw paraphrases of questions, and drop those that are no other wording of the same question."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from reflectune.data.extraction import read_number
from reflectune.data.questions.question import Question
from reflectune.explanations.prompts import paraphrase_request
from reflectune.explanations.results import Paraphrases
from reflectune.explanations.wording import words_in
from reflectune.hashing import seed_of
from reflectune.inference.generation import Completion, Generator
from reflectune.settings.explain import ExplainSettings
from reflectune.stats.agreement import ENTAILED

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
