"""The chats that ask a model about an answer. All share one template and examples, so that none has the better."""

from reflectune.inference.generation import Message, chat_messages
from reflectune.settings.confidence import ConfidenceSettings, EagleSettings
from reflectune.settings.templates import fill

VERDICTS = ("true", "false")


def rating_chat(pair: tuple[str, str], settings: EagleSettings) -> list[Message]:
    """Return the chat that asks for an answer's score."""
    return _chat(fill(settings.system, max_score=settings.max_score), settings, pair, str(settings.max_score), "0")


def true_or_false_chat(pair: tuple[str, str], settings: ConfidenceSettings) -> list[Message]:
    """Return the chat that asks whether an answer is right."""
    return _chat(settings.p_true_system, settings.eagle, pair, *VERDICTS)


def _chat(system: str, settings: EagleSettings, pair: tuple[str, str], right: str, wrong: str) -> list[Message]:
    def turn(question: str, answer: str) -> str:
        return fill(settings.user, question=question, answer=answer.strip(), max_score=settings.max_score)

    examples = [(turn(shown.question, shown.answer), right if shown.correct else wrong) for shown in settings.examples]
    return chat_messages(system, examples, turn(*pair))
