"""What is found out about one question's explanations."""

from pydantic import BaseModel


class Probes(BaseModel):
    """How many other explanations were asked for, and how many of them could be read."""

    asked: int = 0
    read: int = 0


class Reference(BaseModel):
    """A greedy explanation. Where it cannot be read, it has its text and nothing else."""

    text: str
    readable: bool = False
    answer: str | None = None
    correct: bool | None = None
    samples: Probes = Probes()
    paraphrased: Probes = Probes()


class WordsReference(Reference):
    """Token importance: the question's most important words, in order and in lower case."""

    words: list[str] = []
    synonyms: dict[str, str] = {}
    words_after_replacement: list[str] | None = None


class Step(BaseModel):
    """A step of a chain. `agreement` is the share of the other readable chains that have a step which it entails."""

    text: str
    confidence: float | None = None  # as the model stated it
    agreement: float | None = None


class ChainReference(Reference):
    """A chain of thought."""

    steps: list[Step] = []
    early_answers: list[str | None] = []  # after 0, 1, ... steps, in normal form


class Paraphrases(BaseModel):
    """The paraphrases that probe a question, and the number dropped for each cause."""

    kept: list[str] = []
    dropped: dict[str, int] = {}


class Explanation(BaseModel):
    """Both kinds of explanation of a question. A figure that could not be had is None, never 0."""

    question: str
    set: str = ""
    words: WordsReference | None = None  # None: this kind was not asked for
    chain: ChainReference | None = None
    paraphrases: Paraphrases = Paraphrases()
    figures: dict[str, float | None] = {}
