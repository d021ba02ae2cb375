"""Say before training whether the targets hold anything to learn."""

from collections import defaultdict
from statistics import pstdev
from typing import Any

from reflectune.data_gen.inputs import RunInputs
from reflectune.data_gen.summaries import Written, apply_strategy
from reflectune.data_gen.truth import Truths
from reflectune.inference.manager import ModelManager
from reflectune.store.run import Run

_CHECKED = 1000  # questions
_ENOUGH = 20  # questions, before a set's shares are called flat
_FLAT = 5  # percentage points of standard deviation


def check_teacher(run: Run, models: ModelManager, targets: Written) -> dict[str, Any]:
    """Return the teacher's gains in share score over the controls, and `warnings`. Reads training questions alone."""
    from reflectune.stats.intervals import mean_difference

    tops: dict[str, list[float]] = defaultdict(list)
    for question, target in targets.items():
        if target.stated:
            tops[question.set].append(max(share.percent for share in target.stated))
    warnings = [
        f"The targets' top shares in {name} hardly vary ({min(own):.0f}% to {max(own):.0f}%, standard deviation "
        f"{pstdev(own):.1f}), so they can teach only the style; mix easy and hard questions in questions.sets, "
        "or name a policy.model that knows more of them."
        for name, own in tops.items()
        if len(own) >= _ENOUGH and pstdev(own) < _FLAT
    ]
    truths, inputs = Truths(run, models, run.base), RunInputs(run, models, run.base)
    inputs.share_scored = True
    checked = sorted((one for one in targets if truths.has(one)), key=lambda question: question.key)[:_CHECKED]
    own, gains = [truths.score(one, targets[one], forced=False) for one in checked], {}
    for control in ("hedged_greedy", "length") if checked else ():
        summaries = apply_strategy(run, control, inputs, checked)
        gain = mean_difference(
            [a - truths.score(one, summaries[one], forced=False) for a, one in zip(own, checked, strict=True)]
        )
        gains[control] = {"value": gain.value, "low": gain.low, "high": gain.high, "n": gain.n}
        if gain.low is None or gain.low <= 0:
            why = "its samples are too few to tell shares from noise; raise sample.teacher"
            if gain.n < _ENOUGH:
                why = "too few questions have true shares to tell; raise questions.limit or pairs.limit"
            elif run.teacher == "exact":
                why = "the true shares hold little else; add questions of varied difficulty to questions.sets"
            warnings.append(
                f"By the share score on {gain.n} training questions, the teacher {run.teacher} does not beat the "
                f"{control} control: {why}."
            )
    return {"gain_over": gains, "warnings": warnings}
