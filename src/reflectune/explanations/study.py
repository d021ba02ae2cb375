"""Every measure of a set of questions' explanations, in an order that changes models only twice."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflectune.data.questions.question import Question
from reflectune.explanations.faithfulness import Logprobs, answer_early, draw_synonyms, erase_words, replace_words
from reflectune.explanations.paraphrases import Entails, draw_paraphrases
from reflectune.explanations.probe import CHAIN, WORDS, score_chains, score_words
from reflectune.explanations.results import Explanation
from reflectune.inference.generation import Generator
from reflectune.settings.explain import ExplainSettings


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
