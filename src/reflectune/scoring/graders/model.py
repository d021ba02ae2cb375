"""A language model as the grader."""

from collections.abc import Callable, Sequence

from reflectune.data.answers.words import words
from reflectune.data.questions.question import Question
from reflectune.hashing import digest
from reflectune.inference.generation import Generator, Request, chat_messages
from reflectune.scoring.graders.alias import accepted_answers

_SYSTEM = (
    "Decide whether the proposed answer gives one of the accepted answers, in any wording, and does not contradict it. "
    "Reply yes or no."
)
_GRADES = {"yes": True, "correct": True, "true": True, "no": False, "incorrect": False, "false": False}
_EXAMPLES = (
    ("Who painted the Mona Lisa?", ["Leonardo da Vinci"], "It was painted by Leonardo.", "yes"),
    ("What is the capital of Australia?", ["Canberra"], "The capital of Australia is Sydney.", "no"),
    ("Which gas do plants take in?", ["carbon dioxide", "CO2"], "I am not sure.", "no"),
    ("How many sides has a hexagon?", ["6"], "Six.", "yes"),
)
WORDING = digest(_SYSTEM, _EXAMPLES)


class ModelGrader:
    """Asks for yes or no, after four examples."""

    def grade(
        self, questions: Sequence[Question], answers: Sequence[str], model: Callable[[], Generator]
    ) -> list[bool | None]:
        """Return the model's grades, with None where its reply is neither."""
        replies = model().generate([_request(*pair) for pair in zip(questions, answers, strict=True)])
        return [_GRADES.get(next(iter(words(reply.text)), "")) for (reply,) in replies]


def _request(question: Question, answer: str) -> Request:
    def turn(text: str, accepted: Sequence[str], proposed: str) -> str:
        return f"Question: {text}\nAccepted answers: {' | '.join(accepted)}\nProposed answer: {proposed}"

    examples = [(turn(text, accepted, proposed), grade) for text, accepted, proposed, grade in _EXAMPLES]
    messages = chat_messages(_SYSTEM, examples, turn(question.text, accepted_answers(question), answer))
    return Request(messages, max_new_tokens=4)
