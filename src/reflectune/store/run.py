"""A run: a recipe and its folder. This module says what determines every table in it."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data.questions.splits import QuestionPool, load_questions
from reflectune.errors import UserError
from reflectune.hashing import digest
from reflectune.inference.identity import describe_model, model_revision
from reflectune.inference.manager import ModelManager
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import Recipe
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.store.adapters import Adapters
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.manifest import read_manifest
from reflectune.store.records import DpoRow, Samples, SampleSet, Score, SftRow, Summaries, key_of
from reflectune.store.table import R, Table
from reflectune.summaries import prompts
from reflectune.summaries.grouping import Grouper


class Run:
    """Hands out the tables and adapters that the recipe's settings lead to. Writes nothing itself."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.folder = Path(recipe.run_dir).expanduser()
        read_manifest(self.folder)
        self.base = Checkpoint("base", recipe.policy)
        self.answer_prompt = AnswerPrompt(**recipe.sample.model_dump(include=set(AnswerPrompt.model_fields)))
        self.summary_prompt = SummaryPrompt(**recipe.summarize.model_dump(include=set(SummaryPrompt.model_fields)))
        self.adapters = Adapters(self)
        self.revisions: dict[str, str] = {}
        self._tables: dict[Path, Table[Any]] = {}

    @cached_property
    def questions(self) -> QuestionPool:
        """The recipe's questions, by split."""
        return load_questions(self.recipe.questions)

    @cached_property
    def training_prompt(self) -> SummaryPrompt:
        """The prompt that this recipe's adapters are trained on."""
        return self.summary_prompt

    @property
    def evaluation_questions(self) -> list[Question]:
        """The development and test questions that the sweep looks at."""
        return [question for split in self.recipe.sweep.splits for question in getattr(self.questions, split)]

    @cached_property
    def ranked_questions(self) -> list[Question]:
        """The training questions whose summaries the judge ranks."""
        return sorted(self.questions.train, key=lambda question: question.key)[: self.recipe.pairs.limit]

    def revision(self, model: ModelSettings) -> str:
        """Return a model's commit or content digest."""
        name = f"{model.model}@{model.revision}" if model.revision else model.model
        if name not in self.revisions:
            self.revisions[name] = model_revision(model)
        return self.revisions[name]

    def describe(self, model: ModelSettings) -> dict[str, Any]:
        """Return what determines a model's outputs."""
        return describe_model(model, self.revision(model))

    def identity(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return what determines a checkpoint's outputs."""
        return {**self.describe(checkpoint.model), "adapter": checkpoint.adapter_digest}

    def table(self, stem: str, record: type[R], made_by: str, **settings: Any) -> Table[R]:
        """Return the table `<stem>-<fingerprint of settings>`; `made_by` is the command that fills it."""
        table = Table(self.folder / stem, record, settings, made_by)
        return self._tables.setdefault(table.folder, table)

    def samples(self, name: SampleSet, checkpoint: Checkpoint | None = None) -> Table[Samples]:
        """One set of answers, from the base model unless a checkpoint is given."""
        drawn = {} if name == "greedy" else {"seed": self.recipe.seed, name: getattr(self.recipe.sample, name)}
        sample = {**self.answer_prompt.model_dump(), "wording": prompts.ANSWER_WORDING, **drawn}
        policy = self.identity(checkpoint or self.base)
        return self.table(f"samples/{name}", Samples, "sample", policy=policy, sample=sample)

    @cached_property
    def grouping(self) -> dict[str, Any]:
        """What determines which answers count as the same."""
        mode, pool = self.recipe.summarize.grouping, self.questions
        long_answers = any(question.format == "long" for part in (pool.train, pool.dev, pool.test) for question in part)
        uses_nli = mode == "entailment" or (mode == "auto" and long_answers)
        return {"mode": mode, "nli": self.describe(self.recipe.nli) if uses_nli else None}

    def grouper(self, models: ModelManager) -> Grouper:
        """Return what decides which answers are the same."""
        return Grouper(self.recipe.summarize.grouping, models.entailment)

    def sample_based(self, name: str, checkpoint: Checkpoint | None = None, rounded: bool = False) -> Table[Summaries]:
        """The `tally` or `sample_and_summarize` summaries of a checkpoint's teacher samples.

        Only training reads a `rounded` tally: as a sweep's teacher it would be weaker, and flatter the gap closed.
        """
        options = self.recipe.summarize
        summarize = options.model_dump(include={"style", "max_answers"}) | {"grouping": self.grouping}
        if name == "tally":
            summarize["round_to"] = options.round_to if rounded else 1
        else:
            summarize["summarizer"] = self.describe(options.summarizer or self.recipe.policy)
            summarize |= {"max_new_tokens": options.max_new_tokens, "wording": prompts.SUMMARY_WORDING}
        samples = self.samples("teacher", checkpoint).settings
        return self.table(f"summaries/{name}", Summaries, "summarize", samples=samples, summarize=summarize)

    def prompt_of(self, checkpoint: Checkpoint) -> SummaryPrompt:
        """Return the prompt that a checkpoint was trained on, or else the recipe's."""
        return checkpoint.usage.summary if checkpoint.usage else self.summary_prompt

    def one_pass(self, name: str, checkpoint: Checkpoint | None = None, attempts: int = 1) -> Table[Summaries]:
        """A checkpoint's `basic`, `few_shot` or `cot` summaries: the greedy one, then `attempts - 1` sampled ones."""
        checkpoint = checkpoint or self.base
        summarize = {**self.prompt_of(checkpoint).model_dump(), "wording": prompts.SUMMARY_WORDING}
        drawn = {"attempts": attempts, "seed": self.recipe.seed} if attempts > 1 else {}
        policy = self.identity(checkpoint)
        return self.table(f"summaries/{name}", Summaries, "summarize", policy=policy, summarize=summarize, **drawn)

    def controls(self, checkpoint: Checkpoint | None = None) -> Table[Summaries]:
        """The summaries that are made by rule from a checkpoint's greedy answer and tally."""
        tally, line = self.sample_based("tally", checkpoint).settings, self.recipe.judge.wording.sample_line
        return self.table("summaries/controls", Summaries, "summarize", tally=tally, sample_line=line)

    def scores(self, checkpoint: Checkpoint | None = None) -> Table[Score]:
        """Every text that has been scored against a checkpoint's samples, by question and text."""
        judge = self.recipe.judge
        protocol = judge.model_dump(mode="json", exclude=set(ModelSettings.model_fields))
        if not (self.recipe.sample.conditioning and self.recipe.sample.held_out):
            raise UserError("SelfReflect needs judge samples; set sample.conditioning and sample.held_out above 0.")
        return self.table(
            "scores/selfreflect",
            Score,
            "pairs",
            judge=self.describe(judge) | protocol | {"stop_words": sorted(judge.stop_words)},
            conditioning=self.samples("conditioning", checkpoint).settings,
            held_out=self.samples("held_out", checkpoint).settings,
        )

    def sft_data(self) -> Table[SftRow]:
        """The SFT training set."""
        teacher = self.recipe.summarize.teacher
        return self.table(
            "data/sft",
            SftRow,
            "summarize",
            teacher=teacher,
            shuffle_shares=self.recipe.summarize.shuffle_shares,
            targets=self.sample_based(teacher, rounded=True).settings,
            summarize={**self.summary_prompt.model_dump(), "wording": prompts.SUMMARY_WORDING},
            questions=_digest_of(self.questions.train),
        )

    def dpo_data(self) -> Table[DpoRow]:
        """The DPO training set."""
        return self.table(
            "data/dpo",
            DpoRow,
            "pairs",
            sft=self.sft_data().settings,
            scores=self.scores().settings,
            pairs={**self.recipe.pairs.model_dump(), "rank_by": self.recipe.rank_by},
            start=self.adapters.start_of("dpo").adapter_digest,
        )


def _digest_of(questions: Iterable[Question]) -> str:
    keys = sorted((key_of(question), question.split) for question in questions)
    return f"{len(keys)} ({digest(keys)})"
