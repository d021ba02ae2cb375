"""The `summarize` stage: SFT targets for the training questions, and baselines and controls for the others."""

import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, pstdev
from typing import Any

from reflectune.common import UserError, seed_of
from reflectune.data.question import Question
from reflectune.data_gen.sample import asked_questions, read_replies, require_planned, swept_strategies
from reflectune.data_gen.summaries import (
    RunInputs,
    Truths,
    Written,
    apply_strategy,
    own_summaries,
    write_baselines,
    write_targets,
)
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import NAME_TOKENS, NEXT, Layout, nearest_digit, reflection_text
from reflectune.inference.generation import Completion, Leaf, Listed, Message
from reflectune.inference.loading import load_chat
from reflectune.inference.manager import ModelManager
from reflectune.stats.intervals import mean_difference
from reflectune.store.records import SftRow, key_of
from reflectune.store.run import Run
from reflectune.store.table import R, Table, is_main, main_first
from reflectune.summaries.baselines import donor_questions, with_shares_of
from reflectune.summaries.prompts import summary_messages
from reflectune.summaries.shares import name_of, write_summary

log = logging.getLogger(__name__)

# Mass that ends in no enumerated answer is spread over many rare ones, none of which is worth naming.
_LOOSE_WEIGHT = 0.3
_DIGIT_NOISE = 0.6  # of the logarithm of a share that is fed on, so that later shares cannot lean on a true earlier one
_ROWS_EACH = 8  # samples of a question that become rows. Further ones only label them
_CHECKED = 1000  # questions
_ENOUGH = 20  # questions, before a set's shares are called flat
_FLAT = 5  # percentage points of standard deviation
_STRONGER = "name a stronger summarize.summarizer.model, or set summarize.teacher to tally"
_FIXES = {
    "too_long": "lower sample.teacher or shorten the passages, so that the summarizer's prompt fits its window",
    "cut_off": "raise summarize.max_new_tokens",
    "empty": "raise sample.max_new_tokens if the answers were cut off, or name a stronger summarize.summarizer.model",
    "unreadable": _STRONGER,
    "invented": _STRONGER,
}


class RowWriter:
    """TRL applies the chat template itself, so control strings are escaped here, before they enter a row."""

    def __init__(self, run: Run) -> None:
        self.chat = load_chat(run.recipe.policy, thinking=run.recipe.policy.thinking)
        self._prompt, self._greedy = run.training_prompt, run.samples("greedy")

    def prompt_fields(self, question: Question, *about: object, reply: str | None = None) -> dict[str, Any]:
        """Return the fields that every training row has. A whole reply, by default the greedy one, ends its prompt."""
        messages = summary_messages(question, self._prompt)
        if self._prompt.finals:
            reply = self._greedy[key_of(question)].answers[0] if reply is None else reply
            messages = [*messages, {"role": "assistant", "content": reply}]
        return {
            "key": key_of(question, *about),
            "text_key": question.text_key,
            "prompt": self.chat.prepare(messages),
            "chat_template_kwargs": self.chat.template_options,
        }

    def reply(self, text: str) -> list[Message]:
        return self.chat.prepare([{"role": "assistant", "content": NEXT + text if self._prompt.finals else text}])


def write_training_set(data: Table[R], rows: Iterable[R]) -> None:
    with main_first() as main:
        if main:
            data.write_whole(rows)


def reflection_target(question: Question, inputs: RunInputs, layout: Layout) -> list[Listed]:
    """Return the greedy answer and alternatives that are drawn by their probability; fewer where the tree has none."""
    greedy, draw = inputs.greedy(question).text, random.Random(seed_of("reflection", question.key))
    leaves = inputs.leaves(question, layout)
    names = [greedy, *(leaf.text for leaf in leaves if leaf.text)]
    group = dict(zip(names, inputs.grouper.labels(question, [*map(name_of, names)]), strict=True))
    shares: dict[str, float] = defaultdict(float)
    for leaf in leaves:
        if leaf.text:
            shares[group[leaf.text]] += leaf.probability

    listed = [Listed(greedy, shares[group[greedy]], 0)]
    while len(listed) <= inputs.settings.alternatives:
        named, openings = {group[one.answer] for one in listed}, {layout.opening(one.answer) for one in listed}
        leaves = [one for one in leaves if group.get(one.text or "") not in named and _allowed(one, layout, openings)]
        whole = [leaf for leaf in leaves if leaf.text and not any(map(layout.ends_name, leaf.tokens))]
        if not whole:
            break
        (leaf,) = draw.choices(whole, [leaf.probability for leaf in whole])
        name = str(leaf.text)
        listed.append(Listed(name, shares[group[name]], 0, leaf.tokens, soft_labels(leaf.tokens, leaves, layout)))
    return with_shares(question, listed, [one.share for one in listed])


def sampled_targets(question: Question, inputs: RunInputs, layout: Layout) -> list[list[Listed]]:
    """Return a reflection on the greedy reply and on each sample, from the other samples' final answers.

    Those are taken in turn, and each new one is listed. Its share is that among the samples after it, which had no
    part in choosing it, and so is unbiased. A reply with no final answer opens with the first of them.
    """
    names = [name_of(one.text) for one in (inputs.greedy(question), *inputs.samples(question))]
    groups = dict(zip(names, inputs.grouper.labels(question, names), strict=True))
    leaves = [Leaf(tokens := layout.name(name), 1, name if _is_writable(tokens, layout) else None) for name in names]
    targets = []
    for row in range(min(len(names), 1 + _ROWS_EACH)):
        order, listed = [row, *range(row + 1, len(names)), *range(1, row)], list[Listed]()
        for place, index in enumerate(order[:-1]):
            named, openings = {groups[one.answer] for one in listed}, {layout.opening(one.answer) for one in listed}
            new = [leaves[one] for one in order[place:] if leaves[one].text and groups[names[one]] not in named]
            new = [leaf for leaf in new if _allowed(leaf, layout, openings)]
            if new and new[0] is leaves[index] and len(listed) <= inputs.settings.alternatives:
                share = fmean(groups[names[later]] == groups[names[index]] for later in order[place + 1 :])
                soft = soft_labels(new[0].tokens, new, layout) if place else []
                listed.append(Listed(names[index], share, 0, new[0].tokens, soft))
        targets.append(with_shares(question, listed, [one.share for one in listed], row))
    return targets


def _is_writable(name: Sequence[int], layout: Layout) -> bool:
    return 0 < len(name) <= NAME_TOKENS and not any(map(layout.ends_name, name))


def with_shares(question: Question, listed: Sequence[Listed], shares: Sequence[float], *about: int) -> list[Listed]:
    """Give the answers these shares, and 0 where there are too few. Each is written as a noisy digit."""
    noise = random.Random(seed_of("digits", question.key, *about))
    return [
        replace(one, share=round(share, 6), digit=nearest_digit(share * math.exp(noise.gauss(0, _DIGIT_NOISE))))
        for one, share in zip(listed, [*shares, *[0.0] * len(listed)], strict=False)
    ]


def soft_labels(name: Sequence[int], leaves: Sequence[Leaf], layout: Layout) -> list[dict[int, float]]:
    """Return the next token's distribution among these leaves, at each token of a name and after its last."""
    labels = []
    for depth in range(len(name) + 1):
        masses: dict[int, float] = defaultdict(float)
        for leaf in leaves:
            if leaf.tokens[:depth] != list(name[:depth]) or (len(leaf.tokens) == depth and leaf.text is None):
                continue
            # Every way to end adds to the share's bracket. Where one overwrote another, alternatives never stopped.
            ends = len(leaf.tokens) == depth or layout.ends_name(leaf.tokens[depth])
            weight = 1 if leaf.text else _LOOSE_WEIGHT
            masses[layout.open[0] if ends else leaf.tokens[depth]] += weight * leaf.probability
        total = sum(masses.values())
        labels.append({token: float(f"{mass / total:.4g}") for token, mass in masses.items()})
    return labels


def _allowed(leaf: Leaf, layout: Layout, openings: set[str]) -> bool:
    """Tell whether decoding could write this leaf."""
    steps = (layout.allows(leaf.tokens[:depth], token, openings) for depth, token in enumerate(leaf.tokens))
    return bool(leaf.tokens) and all(steps)


def check_teacher(run: Run, models: ModelManager, targets: Written) -> dict[str, Any]:
    """Return the teacher's gains in share score over the controls, and `warnings`. Reads training questions alone."""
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
    own, gains = {one: truths.score(one, targets[one], forced=False) for one in checked}, {}
    for control in ("hedged_greedy", "length") if checked else ():
        summaries = apply_strategy(run, control, inputs, checked)
        gain = mean_difference([own[one] - truths.score(one, summaries[one], forced=False) for one in checked])
        gains[control] = vars(gain)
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


def summarize(run: Run) -> dict[str, Any]:
    """Write the targets and baselines, and return how many targets were kept and why the others were not."""
    train, evaluated = run.questions.train, run.evaluation_questions
    require_planned(run, [*train, *evaluated])
    models = ModelManager(run.recipe.nli)
    read_replies(run, models, run.base, [*train, *evaluated])
    counts = _write_training_set(run, models) if train else {}
    if swept_strategies(run) and (asked := asked_questions(run, evaluated)):
        write_baselines(run, models, run.base, asked)
        own_summaries(run, models, run.base, asked)
    return counts


def _write_training_set(run: Run, models: ModelManager) -> dict[str, Any]:
    teacher, train = run.teacher, sorted(run.questions.train, key=lambda question: question.key)
    written = write_targets(run, models, train)
    left_out = Counter(target.problem for target in written.values() if target.problem)
    reasons = ", ".join(f"{count} {problem.replace('_', ' ')}" for problem, count in left_out.most_common()) or "none"
    if left_out.total() > len(train) / 2:
        fix = _FIXES[left_out.most_common(1)[0][0]]
        raise UserError(f"Most of the {len(train)} {teacher} summaries cannot be targets ({reasons}); {fix}.")
    targets = {question: target for question, target in written.items() if not target.problem}

    data = run.sft_data()
    rows = _sampled_rows if run.training_prompt.finals else _reflection_rows if run.reflects else _summary_rows
    write_training_set(data, rows(run, models, targets))
    log.info("%d %s targets in %s; left out: %s.", len(targets), teacher, data.path, reasons)
    counts: dict[str, Any] = {"targets": len(targets), "left_out": dict(left_out)}
    if run.recipe.summarize.style == "shares":
        counts["teacher_check"] = check_teacher(run, models, targets)
        for warning in counts["teacher_check"]["warnings"] if is_main() else ():
            log.warning("%s", warning)
    return counts


def _reflection_rows(run: Run, models: ModelManager, targets: Written) -> Iterator[SftRow]:
    """Yield each question's reflection or, for the shuffled control, the same with another question's shares."""
    writer, donors = RowWriter(run), donor_questions(targets)
    inputs, layout = RunInputs(run, models, run.base), Layout(StopRules(writer.chat, None))
    for question in targets:
        listed = reflection_target(question, inputs, layout)
        if run.recipe.summarize.shuffle_shares:
            lent = reflection_target(donors[question], inputs, layout)
            listed = with_shares(question, listed, [one.share for one in lent])
        yield SftRow(**writer.prompt_fields(question), completion=writer.reply(reflection_text(listed)), listed=listed)


def _sampled_rows(run: Run, models: ModelManager, targets: Written) -> Iterator[SftRow]:
    """Yield a reflection on each whole reply or, for the shuffled control, the same with another question's shares."""
    writer, donors = RowWriter(run), donor_questions(targets)
    inputs, layout = RunInputs(run, models, run.base), Layout(StopRules(writer.chat, None))
    for question in targets:
        replies: list[Completion] = [inputs.reply(question), *run.samples("teacher")[key_of(question)].completions]
        lists = sampled_targets(question, inputs, layout)
        if run.recipe.summarize.shuffle_shares:
            pairs = enumerate(zip(lists, sampled_targets(donors[question], inputs, layout), strict=True))
            lists = [with_shares(question, own, [one.share for one in lent], row) for row, (own, lent) in pairs]
        for row, (reply, listed) in enumerate(zip(replies, lists, strict=False)):
            if listed:
                fields = writer.prompt_fields(question, row, reply=reply.text)
                yield SftRow(**fields, completion=writer.reply(reflection_text(listed)), listed=listed)


def _summary_rows(run: Run, models: ModelManager, targets: Written) -> Iterator[SftRow]:
    """Yield the teacher's summaries or, for the shuffled control, each with another question's shares."""
    options, writer, donors = run.recipe.summarize, RowWriter(run), donor_questions(targets)
    for question, target in targets.items():
        text = target.text
        if options.shuffle_shares:
            if not (shares := with_shares_of(target.stated or [], targets[donors[question]].stated or [])):
                raise UserError(f"The teacher {run.teacher} states no shares; unset summarize.shuffle_shares.")
            text = write_summary(shares, options.style, fixed=run.teacher == "exact")
        yield SftRow(**writer.prompt_fields(question), completion=writer.reply(text))
