"""The `grpo` stage: train on the policy's own summaries, with SelfReflect as the reward."""

from typing import Any

from reflectune.store.checkpoints import TrainerFolder
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.train.folder import train_once


def grpo(run: Run) -> dict[str, Any]:
    """Train on every process of the launch, and return the figures that the manifest keeps."""

    def require() -> None:
        for table in (run.samples("greedy"), run.samples("conditioning"), run.samples("held_out")):
            table.require(map(key_of, run.ranked_questions))

    def train(training: TrainerFolder) -> None:
        from reflectune.train.fit import fit
        from reflectune.train.grpo_trainer import GrpoTrainer, grpo_rows
        from reflectune.train.job import TrainJob
        from reflectune.train.reward import selfreflect_reward

        recipe = run.recipe
        reward = selfreflect_reward(
            recipe.judge, kind=recipe.rank_by, length_cost=recipe.grpo.length_cost, seed=recipe.seed
        )
        fit(
            TrainJob(run, training, recipe.grpo, run.adapters.start_of("grpo")),
            GrpoTrainer,
            grpo_rows(run),
            reward_funcs=reward,
        )

    return train_once(run, "grpo", require, train)
