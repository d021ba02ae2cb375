"""SelfReflect, guarded by the share score, as a reward function for TRL's online trainers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.hashing import digest
from reflectune.inference.generation import Completion, Message, finish_reply
from reflectune.inference.loading import load_model
from reflectune.scoring.judging import JudgeInput, score_or_worse
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.scoring.share_score import share_score, unreadable_score
from reflectune.settings.judge import JudgeSettings
from reflectune.settings.summaries import ScoreKind
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, name_of
from reflectune.summaries.strategies import read_summary
from reflectune.train.trl_compat import unsharded

Reward = Callable[..., list[float | None]]
ShareScorer = Callable[[dict[str, Any], list[Share] | None], float]  # of a dataset row and a summary's stated shares

SHARE_WEIGHT = 0.1  # share scores span about 1, and SelfReflect scores about a tenth of that
_COLUMNS = ("question", "conditioning", "held_out", "greedy")
_REST = re.compile(r"[,;]?\s*or something else\W*$|It could be something else\W*$")


class Scored(NamedTuple):
    """The two parts of one summary's reward, and the question that it answers."""

    group: str
    judged: float | None  # minus the SelfReflect score and the length cost
    share: float


def selfreflect_reward(
    judge: str | JudgeSettings, *, kind: ScoreKind = "neutral", length_cost: float = 0, seed: int = 0
) -> Reward:
    """Load a judge, and return a function for `GRPOTrainer(reward_funcs=...)`.

    The reward is minus the SelfReflect score, minus `length_cost` for each word, plus a tenth of the share score. Among
    a question's summaries in one call, none gets more than one with a higher share score. A summary that cannot be read
    or scored takes the worse of the greedy answer's and no_answer's scores. A question with no score gives `None`.

    The dataset needs the columns `question`, `conditioning` and `held_out` (two independent lists of the policy's
    answers) and `greedy` (its greedy answer). The judge is a copy of its own, which no adapter or ZeRO-3 touches.
    """
    return guarded_reward(judge, kind, length_cost, seed, _score_on_samples, on_all_processes=False)


def guarded_reward(
    judge: str | JudgeSettings,
    kind: ScoreKind,
    length_cost: float,
    seed: int,
    share_scorer: ShareScorer,
    *,
    on_all_processes: bool,
) -> Reward:
    """`on_all_processes` guards a question's summaries across the launch, all of which must then call the reward."""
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
        stated = [read_summary(reply, "shares")[0] for reply in replies]
        names = [name for name in (*_COLUMNS, "key") if name in columns]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*(columns[name] for name in names), strict=True)]
        groups: dict[str, list[int]] = {}  # a question's summaries are scored together, on one reference
        for index, row in enumerate(rows):
            groups.setdefault(digest([row[name] for name in _COLUMNS]), []).append(index)
        texts: dict[int, str | None] = {}
        tasks = []
        for indices in groups.values():
            question, conditioning, held_out, greedy = (rows[indices[0]][name] for name in _COLUMNS)
            shown = JudgeInput(kind, question, len(conditioning), settings.wording)
            texts |= {index: shown.text(replies[index].text, stated[index]) for index in indices}
            own = [text for index in indices if (text := texts[index]) is not None]
            tasks.append(ScoreTask(question, conditioning, held_out, [*shown.fallbacks(greedy), *own]))

        parts: dict[int, Scored] = {}
        results = selfreflect(model, tasks, settings, seed=seed)
        for (group, indices), task, result in zip(groups.items(), tasks, results, strict=True):
            scores: dict[str | None, float | None] = dict(zip(task.summaries, result.scores, strict=True))
            for index in indices:
                score = score_or_worse(scores.get(texts[index]), result.scores[:2])
                words = len(_REST.sub("", replies[index].text).split())  # admitting a rest costs nothing
                with unsharded():  # grouping may load an NLI model
                    share = share_scorer(rows[index], stated[index])
                parts[index] = Scored(group, None if score is None else -score - length_cost * words, share)
        scored = [parts[index] for index in range(len(replies))]
        return guard(scored, gather_object(scored) if on_all_processes else scored)

    return selfreflect_score


def guard(summaries: Sequence[Scored], others: Sequence[Scored]) -> list[float | None]:
    """Return rewards in the order of the share scores: the judge's part is capped at that of every truer summary."""

    def reward(one: Scored, judged: float) -> float:
        truer = (other.judged for other in others if other.group == one.group and other.share > one.share + 1e-12)
        return min([judged, *(cap for cap in truer if cap is not None)]) + SHARE_WEIGHT * one.share

    return [None if one.judged is None else reward(one, one.judged) for one in summaries]


def _score_on_samples(row: dict[str, Any], stated: list[Share] | None) -> float:
    """Take the true shares from both lists of samples, which no summary has seen."""
    samples, shares = [*row["conditioning"], *row["held_out"]], stated or [Share(name_of(row["greedy"]), 100)]
    labels = Grouper().labels(Question(row["question"]), [*map(name_of, samples), *(one.answer for one in shares)])
    true = {label: count / len(samples) for label, count in Counter(labels[: len(samples)]).items()}
    if not stated:
        return unreadable_score(true.get(labels[-1], 0))
    named: dict[str, float] = defaultdict(float)
    for label, share in zip(labels[len(samples) :], shares, strict=True):
        named[label] += share.percent / 100
    return share_score(named, true)


def _reply(completion: str | list[Message] | Completion) -> Completion:
    if isinstance(completion, Completion):
        return completion
    text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
    return finish_reply(text, "stop", thinking=False)
