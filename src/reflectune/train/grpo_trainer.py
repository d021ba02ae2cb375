"""TRL's GRPO trainer on our prompts, with replies that end and are read as the sampler's are."""

import logging
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from reflectune.errors import UserError
from reflectune.inference.generation import Completion, Request
from reflectune.inference.loading import load_chat
from reflectune.inference.reflection import read_reflection
from reflectune.inference.replies import StopRules
from reflectune.summaries.one_pass import summary_of_reflection
from reflectune.train.grpo import GrpoRow, reply_tokens
from reflectune.train.job import TrainJob
from reflectune.train.tokens import Encoded, Encoder
from reflectune.train.trainers import TrainerMixin

log = logging.getLogger(__name__)


def _encode(encoder: Encoder, row: GrpoRow) -> Encoded:
    """Keep the prompt as messages, which TRL renders with the same template and options."""
    columns = row.model_dump(include={"key", "prompt", "question", "conditioning", "held_out", "greedy"})
    if encoder.reflects:  # TRL continues text as it is
        columns["prompt"] = encoder.layout.replies.render(row.prompt, row.greedy)
    return Encoded(columns, len(encoder.chat.encode(row.prompt)) + row.reply_tokens)


class GrpoTrainer(TrainerMixin, GRPOTrainer):
    """GRPO whose reward knows which summaries were cut off."""

    config_class = GRPOConfig
    encode = _encode
    reads_targets = False

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        if (left_out := len(job.run.ranked_questions) - len(options["train_dataset"])) > 0:
            log.warning("Left out %d questions that are too long, or have no word for the judge to fill in.", left_out)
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
            max_completion_length=reply_tokens(job.run),
        )

    def completions_to_reward(self, rows: list[Any], completions: list[Any], tokens: list[list[int]]) -> list[Any]:
        """With its own length as the limit, a reply that does not end in a stop token counts as cut off.

        A reflection is sampled without forcing, and its shares are those of the digits that it wrote.
        """
        replies: list[Any] = [self._stop_rules.completion(ids, Request((), max_new_tokens=len(ids))) for ids in tokens]
        if not self.job.run.reflects:
            return replies
        lists = (read_reflection(row["greedy"], reply.text) for row, reply in zip(rows, replies, strict=True))
        texts = (summary_of_reflection(listed).text if listed else "" for listed in lists)
        return [Completion(text, reply.finish) for text, reply in zip(texts, replies, strict=True)]
