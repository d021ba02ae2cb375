"""One-pass baselines that prompt the untrained model."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Completion, Request
from reflectune.summaries.prompts import SUMMARY_MARK, summary_messages
from reflectune.summaries.strategies import Role, StrategyInputs, Summary, summary_of

_REASONING_TOKENS = 64  # what `cot` may spend before its summary


class FewShot:
    """The summary prompt after example turns."""

    role: Role = "baseline"
    needs: frozenset[str] = frozenset()

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        return [summary_of(reply, inputs.settings.style) for reply in _replies(questions, inputs, "few_shot", 0)]


class ChainOfThought(FewShot):
    """The model reasons first, and only its summary is kept."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        return [
            summary_of(Completion(reply.text.partition(SUMMARY_MARK)[2].strip(), reply.finish), inputs.settings.style)
            for reply in _replies(questions, inputs, "cot", _REASONING_TOKENS)
        ]


def _replies(questions: Sequence[Question], inputs: StrategyInputs, name: str, more_tokens: int) -> list[Completion]:
    prompt = inputs.settings.prompt
    limit = prompt.max_new_tokens + more_tokens
    return inputs.generate([Request(summary_messages(one, prompt, name), [None], limit) for one in questions])
