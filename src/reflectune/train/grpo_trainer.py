"""TRL's GRPO trainer on our prompts, with replies that end and are read as the sampler's are."""

import logging
from collections.abc import Iterator
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from reflectune.data_gen.rows import RowWriter
from reflectune.errors import UserError
from reflectune.inference.generation import Request
from reflectune.inference.loading import load_chat
from reflectune.inference.replies import StopRules
from reflectune.scoring.clozes import cut_clozes
from reflectune.store.records import TrainingRow, key_of
from reflectune.store.run import Run
from reflectune.train.job import TrainJob
from reflectune.train.tokens import Encoded, Encoder
from reflectune.train.trainers import TrainerMixin

log = logging.getLogger(__name__)


class GrpoRow(TrainingRow):
    """A prompt, the room that its reply needs, and the columns of the reward."""

    reply_tokens: int
    question: str
    conditioning: list[str]
    held_out: list[str]
    greedy: str


def grpo_rows(run: Run) -> Iterator[GrpoRow]:
    """Yield a row for each ranked question that the judge can score."""
    writer, unscorable = RowWriter(run), 0
    greedy, conditioning, held_out = run.samples("greedy"), run.samples("conditioning"), run.samples("held_out")
    for question in run.ranked_questions:
        key = key_of(question)
        if not cut_clozes(held_out[key].answers, run.recipe.judge.stop_words):
            unscorable += 1
            continue
        yield GrpoRow(
            **writer.prompt_fields(question),
            reply_tokens=_reply_tokens(run),
            question=question.text,
            conditioning=conditioning[key].answers,
            held_out=held_out[key].answers,
            greedy=greedy[key].answers[0],
        )
    if unscorable:
        log.warning("Left out %d questions whose held-out answers have no word for the judge to fill in.", unscorable)


def _encode(encoder: Encoder, row: GrpoRow) -> Encoded:
    """Keep the prompt as messages, which TRL renders with the same template and options."""
    columns = row.model_dump(include={"prompt", "question", "conditioning", "held_out", "greedy"})
    return Encoded(columns, len(encoder.chat.encode(row.prompt)) + row.reply_tokens)


class GrpoTrainer(TrainerMixin, GRPOTrainer):
    """GRPO whose reward knows which summaries were cut off."""

    config_class = GRPOConfig
    encode = _encode

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        questions = options["args"].generation_batch_size // options["args"].num_generations
        if len(options["train_dataset"]) < questions:  # TRL drops an unfilled batch, and would train on nothing
            raise UserError(
                f"A GRPO batch takes {questions} questions and there are {len(options['train_dataset'])}; "
                "add training questions, raise pairs.limit, or lower grpo.per_device_train_batch_size."
            )
        super().__init__(job, trained_on, **options)
        policy = job.run.recipe.policy
        self._stop_rules = StopRules(load_chat(policy, thinking=policy.thinking), self.model)

    @classmethod
    def configure(cls, job: TrainJob) -> Any:
        """Add the policy's template options and the summary's token limit."""
        policy = job.run.recipe.policy
        return cls.config_class(
            **job.options(),
            chat_template_kwargs=load_chat(policy, thinking=policy.thinking).template_options,
            max_completion_length=_reply_tokens(job.run),
        )

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, tokens: list[list[int]]) -> Any:
        # With its own length as the limit, a reply that does not end in a stop token counts as cut off.
        replies = [self._stop_rules.completion(ids, Request((), max_new_tokens=len(ids))) for ids in tokens]
        return super()._calculate_rewards(inputs, prompts, replies, tokens)


def _reply_tokens(run: Run) -> int:
    policy = run.recipe.policy
    return run.summary_prompt.max_new_tokens + policy.thinking * policy.thinking_tokens
