"""The `grpo` stage: train on the policy's own summaries, rewarded by SelfReflect and the share score."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from reflectune.data_gen.answers import asked_questions, draw_samples
from reflectune.data_gen.plan import JUDGE_SETS
from reflectune.data_gen.rows import RowWriter
from reflectune.data_gen.sample import require_planned
from reflectune.data_gen.truth import Truths
from reflectune.inference.manager import ModelManager
from reflectune.inference.reflection import CLOSE, NEXT, OPEN
from reflectune.scoring.clozes import cut_clozes
from reflectune.store.records import TrainingRow, key_of
from reflectune.store.run import Run
from reflectune.summaries.shares import Share
from reflectune.summaries.strategies import Summary
from reflectune.train.stage import train

if TYPE_CHECKING:
    from reflectune.train.job import TrainJob


REWARD_VERSION = 1  # raise it with any change to the reward, so that no earlier adapter counts as finished


class GrpoRow(TrainingRow):
    """A prompt, the room that its reply needs, and the columns of the reward."""

    reply_tokens: int
    question: str
    conditioning: list[str]
    held_out: list[str]
    greedy: str


class Grpo:
    """GRPO on the ranked questions. It needs only their samples."""

    def prepare(self, run: Run) -> None:
        """Draw the judge's samples, which `sample` leaves out unless the recipe's stages rank summaries."""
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
                    reply_tokens=reply_tokens(run),
                    question=question.text,
                    conditioning=conditioning[key].answers,
                    held_out=held_out[key].answers,
                    greedy=greedy[key].answers[0],
                )

    def loss_settings(self, run: Run) -> dict[str, Any]:
        """Return the reward's version."""
        return {"reward_version": REWARD_VERSION}

    def inputs(self, run: Run) -> dict[str, Any]:
        """Return the settings that determine the rows and the reward."""
        data = {"prompts": run.sft_data().settings, "scores": run.scores().settings}
        return {"data": data, "limit": run.recipe.pairs.limit, "rank_by": run.recipe.rank_by}

    def arguments(self, job: "TrainJob") -> dict[str, Any]:
        """Return further arguments of TRL's trainer."""
        from reflectune.train.reward import guarded_reward

        run, recipe = job.run, job.run.recipe
        truths = Truths(run, ModelManager(recipe.nli), run.base)
        questions = {key_of(question): question for question in run.ranked_questions}

        def share_score(row: dict[str, Any], stated: list[Share] | None) -> float:
            if recipe.summarize.style == "prose":  # it states no shares, and must not be paid for starting to
                return 0
            return truths.score(questions[row["key"]], Summary(text="", stated=stated), forced=False)

        options = (recipe.judge, recipe.rank_by, recipe.grpo.length_cost, recipe.seed)
        return {"reward_funcs": guarded_reward(*options, share_score, on_all_processes=True)}

    @property
    def trainer_class(self) -> type:
        """Imported late, since it is slow to import."""
        from reflectune.train.grpo_trainer import GrpoTrainer

        return GrpoTrainer


def reply_tokens(run: Run) -> int:
    """Return the most tokens that a summary may take, its reasoning included."""
    policy, prompt = run.recipe.policy, run.training_prompt
    if prompt.alternatives is not None:  # with the base model's answer, and a token for each character of punctuation
        return (1 + prompt.alternatives) * (run.answer_prompt.max_new_tokens + len(f"{OPEN}0{CLOSE}{NEXT}"))
    return run.summary_prompt.max_new_tokens + policy.thinking * policy.thinking_tokens


def grpo(run: Run) -> dict[str, Any]:
    """Run this stage alone."""
    return train(run, "grpo")
