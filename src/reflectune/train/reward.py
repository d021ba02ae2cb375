"""SelfReflect as a reward function for TRL's online trainers."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from reflectune.errors import UserError
from reflectune.inference.generation import Completion, Message, finish_reply
from reflectune.inference.loading import load_model
from reflectune.scoring.judging import JudgeInput, score_or_worse
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.judge import JudgeSettings
from reflectune.settings.summaries import ScoreKind
from reflectune.summaries.strategies import read_summary
from reflectune.train.trl_compat import unsharded

_COLUMNS = ("question", "conditioning", "held_out", "greedy")


def selfreflect_reward(
    judge: str | JudgeSettings, *, kind: ScoreKind = "neutral", length_cost: float = 0, seed: int = 0
) -> Callable[..., list[float | None]]:
    """Load a judge, and return a function for `GRPOTrainer(reward_funcs=...)`.

    The reward is minus the SelfReflect score, minus `length_cost` for each word. A summary that cannot be read or
    scored takes the worse of the greedy answer's and no_answer's scores. A question with no score gives `None`.

    The dataset needs the columns `question`, `conditioning` and `held_out` (two independent lists of the policy's
    answers) and `greedy` (its greedy answer). The judge is a copy of its own, which no adapter or ZeRO-3 touches.
    """
    if kind not in ("neutral", "as_written"):
        raise UserError(f"There is no kind of score {kind!r}; choose neutral or as_written.")
    settings = JudgeSettings(model=judge) if isinstance(judge, str) else judge
    with unsharded():
        model = load_model(settings)

    def selfreflect_score(
        completions: Sequence[str | list[Message] | Completion], **columns: Any
    ) -> list[float | None]:
        if missing := [name for name in _COLUMNS if name not in columns]:
            raise UserError(f"The reward needs the dataset columns {', '.join(_COLUMNS)}; add {', '.join(missing)}.")
        replies = [_reply(completion) for completion in completions]
        rows = list(zip(*(columns[name] for name in _COLUMNS), strict=True))
        groups: dict[str, list[int]] = {}  # a question's summaries are scored together, on one reference
        for index, row in enumerate(rows):
            groups.setdefault(json.dumps(row), []).append(index)
        texts: dict[int, str | None] = {}
        tasks = []
        for indices in groups.values():
            question, conditioning, held_out, greedy = rows[indices[0]]
            shown = JudgeInput(kind, question, len(conditioning), settings.wording)
            texts |= {i: shown.text(replies[i].text, read_summary(replies[i], "shares")[0]) for i in indices}
            own = [text for index in indices if (text := texts[index]) is not None]
            tasks.append(ScoreTask(question, conditioning, held_out, [*shown.fallbacks(greedy), *own]))

        rewards: list[float | None] = [None] * len(replies)
        results = selfreflect(model, tasks, settings, seed=seed)
        for indices, task, result in zip(groups.values(), tasks, results, strict=True):
            scores: dict[str | None, float | None] = dict(zip(task.summaries, result.scores, strict=True))
            for index in indices:
                if (score := score_or_worse(scores.get(texts[index]), result.scores[:2])) is not None:
                    rewards[index] = -score - length_cost * len(replies[index].text.split())
        return rewards

    return selfreflect_score


def _reply(completion: str | list[Message] | Completion) -> Completion:
    if isinstance(completion, Completion):
        return completion
    text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
    return finish_reply(text, "stop", thinking=False)
