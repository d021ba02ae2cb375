"""GRPO on the policy's own summaries, rewarded by SelfReflect and the share score. It needs only the samples."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

from accelerate.utils import gather_object
from trl import GRPOConfig, GRPOTrainer

from reflectune.common import UserError, digest
from reflectune.data.question import Question
from reflectune.data_gen.sample import JUDGE_SETS, asked_questions, draw_samples, require_planned
from reflectune.data_gen.summaries import Truths
from reflectune.data_gen.summarize import RowWriter
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import CLOSE, NEXT, OPEN, read_reflection
from reflectune.inference.generation import Completion, Message, Request, finish_reply
from reflectune.inference.loading import load_model
from reflectune.inference.manager import ModelManager
from reflectune.scoring.judging import JudgeInput, score_or_worse
from reflectune.scoring.selfreflect import ScoreTask, cut_clozes, selfreflect
from reflectune.settings.models import JudgeSettings
from reflectune.settings.stages import ScoreKind
from reflectune.store.records import TrainingRow, key_of
from reflectune.store.run import Run
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.one_pass import summary_of_reflection
from reflectune.summaries.shares import Share, name_of, share_score, unreadable_score
from reflectune.summaries.strategies import Summary, summary_of
from reflectune.train.setup import Encoder, TrainerHooks, TrainJob

log = logging.getLogger(__name__)

REWARD_VERSION = 1  # raise it with any change to the reward, so that no earlier adapter counts as finished
SHARE_WEIGHT = 0.1  # share scores span about 1, and SelfReflect scores about a tenth of that
_COLUMNS = ("question", "conditioning", "held_out", "greedy")
_REST = re.compile(r"[,;]?\s*or something else\W*$|It could be something else\W*$")
# Once a config exists under ZeRO-3, models load sharded, and only its trainer could run them.
_unsharded = patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None)

Reward = Callable[..., list[float | None]]
ShareScorer = Callable[[dict[str, Any], list[Share] | None], float]  # of a dataset row and a summary's stated shares


def train_grpo(job: TrainJob) -> None:
    if job.run.reflects and job.start.adapter is None:
        raise UserError(
            "An untrained model writes no reflection that GRPO could reward; run `reflectune sft` first, "
            "or set summarize.reflect to false."
        )
    reward, prompts = run_reward(job.run), job.tokenize(encode_prompt)
    if (left_out := len(job.run.ranked_questions) - len(prompts)) > 0:
        log.warning("Left out %d questions that are too long, or have no word for the judge to fill in.", left_out)
    # The config comes first: under ZeRO-3 it makes the model load in shards.
    options = {"chat_template_kwargs": job.chat.template_options, "max_completion_length": _reply_tokens(job.run)}
    config = job.config(GRPOConfig, **options)
    if len(prompts) < (wanted := config.generation_batch_size // config.num_generations):
        raise UserError(  # TRL drops an unfilled batch, and would train on nothing
            f"A GRPO batch takes {wanted} questions and there are {len(prompts)}; "
            "add training questions, raise pairs.limit, or lower grpo.per_device_train_batch_size."
        )
    model, new_lora = job.load_policy(config, prompts)  # the start is also the reference

    trainer = SummaryTrainer(
        job,
        model=model,
        args=config,
        reward_funcs=reward,
        train_dataset=prompts,
        processing_class=job.chat.tokenizer,
        peft_config=new_lora,
        callbacks=job.callbacks,  # snapshots, progress, and a stop where the loss is not finite
    )
    trainer.train(resume_from_checkpoint=job.output.last_checkpoint())
    job.finish(trainer)


class GrpoRow(TrainingRow):
    """A prompt, the room that its reply needs, and the columns of the reward."""

    reply_tokens: int
    question: str
    conditioning: list[str]
    held_out: list[str]
    greedy: str


def encode_prompt(encoder: Encoder, row: GrpoRow) -> dict[str, Any]:
    """Keep the prompt as messages, which TRL renders with the same template and options."""
    columns = row.model_dump(include={"key", "prompt", *_COLUMNS})
    if encoder.alternatives is not None:  # TRL continues text as it is
        columns["prompt"] = encoder.layout.replies.render(row.prompt, row.greedy)
    return columns | {"length": len(encoder.chat.encode(row.prompt)) + row.reply_tokens}


def _reply_tokens(run: Run) -> int:
    policy, alternatives = run.recipe.policy, run.training_prompt.alternatives
    if alternatives is not None:  # with the base model's answer, and a token for each character of punctuation
        return (1 + alternatives) * (run.answer_prompt.max_new_tokens + len(f"{OPEN}0{CLOSE}{NEXT}"))
    return run.summary_prompt.max_new_tokens + (policy.thinking_tokens if policy.thinking else 0)


class SummaryTrainer(TrainerHooks, GRPOTrainer):
    """TRL's trainer, whose reward gets summaries as people would read them, and knows which were cut off."""

    def __init__(self, job: TrainJob, **options: Any) -> None:
        super().__init__(**options)
        self._reflects, self._stop_rules = job.run.reflects, StopRules(job.chat, self.model)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """To rendered text TRL would add the tokenizer's first token, which the template has written already."""
        if self._reflects:
            return [self._stop_rules.chat.tokenize(prompt) for prompt in prompts], None, {}
        return super()._tokenize_prompts(prompts)

    def _calculate_rewards(self, rows: Any, prompts: Any, _completions: Any, tokens: list[list[int]]) -> Any:
        replies = []
        for row, ids in zip(rows, tokens, strict=True):
            # With its own length as the limit, a reply that does not end in a stop token counts as cut off.
            reply: Any = self._stop_rules.completion(ids, Request((), max_new_tokens=len(ids)))
            if self._reflects:  # it was sampled without forcing, so its shares are those of the digits that it wrote
                listed = read_reflection(row["greedy"], reply.text)
                reply = Completion(summary_of_reflection(listed).text if listed else "", reply.finish)
            replies.append(reply)
        return super()._calculate_rewards(rows, prompts, replies, tokens)


def run_reward(run: Run) -> Reward:
    """Return the reward under a run's own true shares. Every process of the launch must call it at each step."""
    recipe, truths = run.recipe, Truths(run, ModelManager(run.recipe.nli), run.base)
    questions = {key_of(question): question for question in run.ranked_questions}

    def scorer(row: dict[str, Any], stated: list[Share] | None) -> float:
        if recipe.summarize.style == "prose":  # it states no shares, and must not be paid for starting to
            return 0
        return truths.score(questions[row["key"]], Summary(text="", stated=stated), forced=False)

    return _reward(recipe.judge, recipe.rank_by, recipe.grpo.length_cost, recipe.seed, scorer, gather_object)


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
    if kind not in ("neutral", "as_written"):
        raise UserError(f"There is no kind of score {kind!r}; choose neutral or as_written.")
    settings = JudgeSettings(model=judge) if isinstance(judge, str) else judge
    return _reward(settings, kind, length_cost, seed, _score_on_samples, gather=list)


class Scored(NamedTuple):
    """The two parts of one summary's reward, and the question that it answers."""

    group: str
    judged: float | None  # minus the SelfReflect score and the length cost
    share: float


def _reward(
    judge: JudgeSettings, kind: ScoreKind, length_cost: float, seed: int, scorer: ShareScorer, gather: Any
) -> Reward:
    """`gather` turns one call's scored summaries into all that they are guarded against."""
    with _unsharded:
        model = load_model(judge)

    def selfreflect_score(completions: Sequence[str | list[Message] | Completion], **data: Any) -> list[float | None]:
        if missing := [name for name in _COLUMNS if name not in data]:
            raise UserError(f"The reward needs the dataset columns {', '.join(_COLUMNS)}; add {', '.join(missing)}.")
        replies = [_reply(completion) for completion in completions]
        stated = [summary_of(reply, "shares").stated for reply in replies]
        rows = [{name: data[name][i] for name in (*_COLUMNS, "key") if name in data} for i in range(len(replies))]
        groups: dict[str, list[int]] = {}  # a question's summaries are scored together, on one reference
        for index, row in enumerate(rows):
            groups.setdefault(digest([row[name] for name in _COLUMNS]), []).append(index)
        texts: dict[int, str | None] = {}
        tasks = []
        for indices in groups.values():
            question, conditioning, held_out, greedy = (rows[indices[0]][name] for name in _COLUMNS)
            shown = JudgeInput(kind, question, len(conditioning), judge.wording)
            texts |= {index: shown.text(replies[index].text, stated[index]) for index in indices}
            own = [text for index in indices if (text := texts[index]) is not None]
            tasks.append(ScoreTask(question, conditioning, held_out, [*shown.fallbacks(greedy), *own]))

        parts: dict[int, Scored] = {}
        results = selfreflect(model, tasks, judge, seed=seed)
        for (group, indices), task, result in zip(groups.items(), tasks, results, strict=True):
            scores: dict[str | None, float | None] = dict(zip(task.summaries, result.scores, strict=True))
            for index in indices:
                score = score_or_worse(scores.get(texts[index]), result.scores[:2])
                words = len(_REST.sub("", replies[index].text).split())  # admitting a rest costs nothing
                with _unsharded:  # grouping may load an NLI model
                    share = scorer(rows[index], stated[index])
                parts[index] = Scored(group, None if score is None else -score - length_cost * words, share)
        scored = [parts[index] for index in range(len(replies))]
        return guard(scored, gather(scored))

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


class Grpo:
    """The stage as the run folder knows it: its rows, and the settings that determine its adapter."""

    trainer_class, config_class, fit = SummaryTrainer, GRPOConfig, staticmethod(train_grpo)

    def prepare(self, run: Run) -> None:
        """Draw the judge's samples, which `sample` leaves out unless the recipe's stages rank summaries."""
        if run.training_prompt.finals:
            raise UserError(
                "GRPO cannot train a reflection on a whole reply; leave it out, or set summarize.reflect to false."
            )
        require_planned(run, run.ranked_questions)
        draw_samples(run, ModelManager(run.recipe.nli), run.base, run.ranked_questions, lambda _: JUDGE_SETS)

    def rows(self, run: Run) -> Iterator[GrpoRow]:
        """Yield a row for each ranked question that the judge can score."""
        greedy, conditioning, held_out = run.samples("greedy"), run.samples("conditioning"), run.samples("held_out")
        for table in (greedy, conditioning, held_out):
            table.require(map(key_of, run.ranked_questions))
        writer = RowWriter(run)
        for question in asked_questions(run, run.ranked_questions):
            key = key_of(question)
            if cut_clozes(held_out[key].answers, run.recipe.judge.stop_words):
                yield GrpoRow(
                    **writer.prompt_fields(question),
                    reply_tokens=_reply_tokens(run),
                    question=question.text,
                    conditioning=conditioning[key].answers,
                    held_out=held_out[key].answers,
                    greedy=greedy[key].answers[0],
                )

    def inputs(self, run: Run) -> dict[str, Any]:
        data = {"prompts": run.sft_data().settings, "scores": run.scores().settings}
        return {"data": data, "limit": run.recipe.pairs.limit, "rank_by": run.recipe.rank_by}

    def loss_settings(self, run: Run) -> dict[str, Any]:
        return {"reward_version": REWARD_VERSION}
