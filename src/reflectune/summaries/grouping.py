"""Read each reply for its final answer, decide which answers are the same, and add up their weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from reflectune.common import digest
from reflectune.data.answers import extract, normal_form, read_yes_no
from reflectune.data.answers.finals import asks_steps, final_by_rule, is_sentence, name_reply
from reflectune.data.answers.numbers import values_of
from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Generator, Request, chat_messages
from reflectune.summaries.shares import Share, name_of

Entails = Callable[[list[tuple[str, str]]], list[float]]
Reads = Callable[[list[tuple[Question, str]]], list[str]]  # from each question and whole reply to a short name
Weighted = Sequence[tuple[str, float]]

_SYSTEM = "When asked for your answer alone, copy it from your last reply, in a few words."
_ASK = "In a few words: {}"  # without the question again, small models copy the reply's subject
# Model-written: question, reply, final answer.
_EXAMPLES = (
    ("What is the largest city of Scotland?", "The largest city of Scotland is Glasgow, on the Clyde.", "Glasgow"),
    ("who painted the mona lisa", "Leonardo da Vinci painted the Mona Lisa. He began it in 1503.", "Leonardo da Vinci"),
    ("When did the Eiffel Tower open?", "The Eiffel Tower, in Paris, was opened in 1889 for a fair.", "1889"),
    ("what is paper made from", "Paper is mostly made from wood pulp, which is pressed and dried.", "wood pulp"),
)
READING_WORDING = digest(_SYSTEM, _ASK, _EXAMPLES)
_MOST_KEPT = 100_000  # readings in a grouper's memory; a server's grouper lives long


def needs_reading(question: Question, reply: str) -> bool:
    """Tell whether only a model can find a reply's final answer: it is a sentence that no rule can read."""
    open_ended = question.format not in ("number", "choice")  # there a model would make up what the reply lacks
    return open_ended and is_sentence(question, reply) and final_by_rule(question, reply) is None


def read_finals(backend: Generator, pairs: Sequence[tuple[Question, str]]) -> list[str]:
    """Ask the model for each reply's final answer. Small ones answer anew, so the reply must hold what they say."""
    examples = [turn for text, reply, final in _EXAMPLES for turn in ((text, reply), (_ASK.format(text), final))]
    chats = [chat_messages(_SYSTEM, [*examples, (one.text, reply)], _ASK.format(one.text)) for one, reply in pairs]
    replies = backend.generate([Request(chat, max_new_tokens=12) for chat in chats]) if chats else []
    names = []
    for (question, reply), (said,) in zip(pairs, replies, strict=True):
        if question.format == "yes_no":
            names.append((read_yes_no(said.text) or "").capitalize())
            continue
        few = said.text.partition("\n")[0]
        whole = said.finish == "stop" or few != said.text
        names.append(name_reply(question, reply, few if whole else ""))
    return names


class Grouper:
    """Groups replies by their final answers: the option, number, verdict or normalized name, or by entailment.

    Without `reads`, the replies are taken to be short answers, and one that no rule reads is its own name.
    """

    def __init__(self, mode: str = "rule", entails: Entails | None = None, reads: Reads | None = None) -> None:
        self._mode, self._entails, self._reads = mode, entails, reads
        self._read: dict[tuple[Question, str], str] = {}

    def read(self, pairs: Iterable[tuple[Question, str]]) -> dict[tuple[Question, str], str]:
        """Return the model's reading of the replies that need one. Call it ahead to read many questions' at once."""
        if self._reads is None:
            return {}
        if len(self._read) > _MOST_KEPT:
            self._read = {}
        kept, wanted = self._read, {pair: (pair[0], name_of(pair[1])) for pair in pairs if needs_reading(*pair)}
        if missing := [pair for pair in dict.fromkeys(wanted.values()) if pair not in kept]:
            kept.update(zip(missing, self._reads(missing), strict=True))
        return {pair: kept[plain] for pair, plain in wanted.items()}

    def shortens(self, question: Question, reply: str) -> bool:
        """Tell whether a reply is read for its final answer, and is not taken whole."""
        reading = self._reads is not None or question.format not in ("short", "long") or asks_steps(question)
        return reading and is_sentence(question, reply)

    def names(self, question: Question, replies: Sequence[str]) -> list[str]:
        """Return each reply's final answer as a short name, or "" where it has none."""
        read = self.read((question, reply) for reply in replies)

        def name(reply: str) -> str:
            if not self.shortens(question, reply):
                return reply
            if (final := final_by_rule(question, reply)) is not None:
                return final
            return read.get((question, reply), "") if self._reads else reply

        return [name_of(name(reply)) for reply in replies]

    def labels(self, question: Question, answers: Sequence[str]) -> list[str]:
        """Return a label for each answer; equal labels are one group. Replies with no final answer do not agree."""
        names = self.names(question, answers)
        labels = _rule_labels(question, names)
        by_meaning = {"auto": ("long",), "entailment": ("short", "long")}.get(self._mode, ())
        if self._entails is not None and question.format in by_meaning:
            wordings = {label: name_of(answers[labels.index(label)]) for label in labels if label}
            joined = _join_by_entailment(question.question, wordings, self._entails)
            labels = [joined.get(label, label) for label in labels]
        return [label if name else normal_form(one) for label, name, one in zip(labels, names, answers, strict=True)]


def _rule_labels(question: Question, answers: Sequence[str]) -> list[str]:
    """Read each distinct answer once. "20%" joins whichever of 0.2 and 20 is among the answers."""
    readings = {answer: extract(question, answer) for answer in dict.fromkeys(answers)}
    present = set(readings.values())
    labels = {}
    for answer, reading in readings.items():
        if reading is None:
            labels[answer] = normal_form(answer)
        else:
            labels[answer] = "=" + next((value for value in values_of(reading) if value in present), reading)
    return [labels[answer] for answer in answers]


def _join_by_entailment(question: str, wordings: dict[str, str], entails: Entails) -> dict[str, str]:
    """Let the first ungrouped answer take all that are equivalent to it, until none is left."""
    texts = {label: f"{question} {wording}" for label, wording in wordings.items()}
    joined: dict[str, str] = {}
    while left := [label for label in texts if label not in joined]:
        head, *others = left
        if others:
            forward = entails([(texts[head], texts[other]) for other in others])
            others = [other for other, probability in zip(others, forward, strict=True) if probability >= 0.5]
        if others:
            back = entails([(texts[other], texts[head]) for other in others])
            others = [other for other, probability in zip(others, back, strict=True) if probability >= 0.5]
        joined |= dict.fromkeys([head, *others], head)
    return joined


def weigh_samples(samples: Sequence[Completion]) -> Weighted:
    """Give each finished sample an equal weight. Cut-off samples count, but are never named."""
    return [(sample.text, 1 / len(samples)) for sample in samples if sample.finish == "stop"]


def group_answers(question: Question, answers: Weighted, grouper: Grouper, first: str | None = None) -> list[Share]:
    """Return the groups, the largest first, each under its commonest name. A reply with no final answer is in none.

    With `first`, that answer leads and names its own group, even where its share is 0.
    """
    given = [(text, weight) for text, weight in [(first, 0.0), *answers] if text]
    texts = [text for text, _ in given]
    names, labels = grouper.names(question, texts), grouper.labels(question, texts)
    if first:
        names[0] = names[0] or name_of(first)
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for label, name, (_, weight) in zip(labels, names, given, strict=True):
        if name or label in groups:
            groups[label][name] += weight
    shares = [Share(max(own, key=own.__getitem__), round(100 * sum(own.values()), 9)) for own in groups.values()]
    leading = [Share(names[0], shares.pop(0).percent)] if first else []
    return leading + sorted(shares, key=lambda share: -share.percent)


def not_among(question: Question, shares: Sequence[Share], answers: Sequence[str], grouper: Grouper) -> list[Share]:
    """Return the shares whose answer is in no group of `answers`."""
    labels = grouper.labels(question, [*map(name_of, answers), *(share.answer for share in shares)])
    held = set(labels[: len(answers)])
    return [share for share, label in zip(shares, labels[len(answers) :], strict=True) if label not in held]
