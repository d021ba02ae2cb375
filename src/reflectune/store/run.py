"""A run: a recipe and its folder. This module says what determines every table in it."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data.questions.splits import QuestionPool, load_questions
from reflectune.errors import UserError
from reflectune.hashing import digest
from reflectune.inference.identity import describe_model, model_revision, tokenizer_digest
from reflectune.inference.loading import auto_dtype
from reflectune.inference.manager import ModelManager
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import Recipe, with_dtype
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.store.adapters import Adapters
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.grouping import cached_grouper
from reflectune.store.manifest import read_manifest
from reflectune.store.records import DpoRow, Likely, Samples, SampleSet, Score, SftRow, Summaries, key_of
from reflectune.store.table import R, Table
from reflectune.summaries import prompts
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.strategies import STRATEGIES


class Run:
    """Hands out the tables and adapters that the recipe's settings lead to. Writes nothing itself."""

    def __init__(self, recipe: Recipe) -> None:
        self.folder = Path(recipe.run_dir).expanduser()
        # `auto` keeps the meaning that it had for the folder's first stage, so no table mixes precisions.
        self.auto_dtype: str = read_manifest(self.folder).get("dtype") or auto_dtype()
        self.typed_dtype = recipe.policy.dtype  # which travels with an adapter, to other hardware
        self.recipe = recipe = with_dtype(recipe, self.auto_dtype)
        self.base = Checkpoint("base", recipe.policy)
        self.answer_prompt = AnswerPrompt(**recipe.sample.model_dump(include=set(AnswerPrompt.model_fields)))
        self.summary_prompt = recipe.summarize.prompt
        self.adapters = Adapters(self)
        self.revisions: dict[str, str] = {}
        self._tables: dict[Path, Table[Any]] = {}

    @cached_property
    def questions(self) -> QuestionPool:
        """The recipe's questions, by split."""
        return load_questions(self.recipe.questions)

    @cached_property
    def teacher(self) -> str:
        """The strategy that writes the targets, with `auto` resolved."""
        options, pool = self.recipe.summarize, self.questions
        enumerable = any(map(self.can_enumerate, pool.train or [*pool.dev, *pool.test]))
        if options.teacher == "auto":
            return "exact" if enumerable and options.style == "shares" and options.round_to == 1 else "tally"
        if options.teacher == "exact" and not enumerable:
            raise UserError(
                "The exact teacher needs short answers from local weights, with thinking off; "
                "set summarize.teacher to tally."
            )
        return options.teacher

    @property
    def share_scored(self) -> bool:
        """Whether the sweep measures the share score and skill."""
        return "shares" in self.recipe.sweep.columns and self.recipe.summarize.style == "shares"

    def can_enumerate(self, question: Question) -> bool:
        """Tell whether a question's likely answers can be computed, and need not be sampled."""
        return self.recipe.policy.server is None and not self.recipe.policy.thinking and question.format != "long"

    def is_enumerated(self, question: Question) -> bool:
        """Tell whether the run has a question's exact answers: for its teacher, or for the sweep's share score."""
        asked = self.share_scored or "exact" in self.recipe.summarize.baselines
        return self.can_enumerate(question) and (self.teacher == "exact" or (asked and question.split != "train"))

    @cached_property
    def training_prompt(self) -> SummaryPrompt:
        """The prompt that adapters are trained on. Exact targets follow the very prompt that gave the answers."""
        prompt = self.summary_prompt
        own_wording = prompt.instruction is not None or prompt.examples or prompt.style == "prose"
        if own_wording or self.teacher != "exact":
            return prompt
        options = self.recipe.summarize
        alternatives = options.alternatives if options.reflect else None
        return prompt.model_copy(update={"answering": self.answer_prompt, "alternatives": alternatives})

    @property
    def reflects(self) -> bool:
        """Whether adapters learn to continue the base model's answer, and not to write a whole summary."""
        return self.training_prompt.reflects

    @property
    def sft_loss(self) -> str:
        """The name of the SFT loss, with `auto` resolved."""
        if self.recipe.sft.loss != "auto":
            return self.recipe.sft.loss
        return "share" if self.reflects and not self.recipe.sft.tunes_trl_loss else "cross_entropy"

    @property
    def rivals(self) -> int:
        """How many first tokens, beside the greedy one, enumeration follows however rare they are."""
        return self.training_prompt.alternatives or 0

    @property
    def evaluation_questions(self) -> list[Question]:
        """The development and test questions that the sweep looks at."""
        return [question for split in self.recipe.sweep.splits for question in getattr(self.questions, split)]

    @cached_property
    def judged_keys(self) -> set[str]:
        """The evaluation questions that the judge scores: under `sweep.judge_limit`, a random draw."""
        sweep, questions = self.recipe.sweep, self.evaluation_questions
        if "selfreflect" not in sweep.columns:
            return set()
        if sweep.judge_limit is None:
            return {question.key for question in questions}
        # Where the share score chooses the best checkpoint, development questions need no judge.
        splits = {"test"} if self.share_scored and any(one.split == "test" for one in questions) else {"dev", "test"}
        drawn = (sorted((one.key for one in questions if one.split == split), key=digest) for split in splits)
        return {key for keys in drawn for key in keys[: sweep.judge_limit]}

    @cached_property
    def ranked_questions(self) -> list[Question]:
        """The training questions whose summaries the judge ranks, drawn from each set in proportion."""
        ordered = sorted(self.questions.train, key=lambda question: question.key)
        if self.recipe.pairs.balanced:
            sizes, seen = Counter(question.set for question in ordered), Counter[str]()
            places = {}
            for question in ordered:
                seen[question.set] += 1
                places[question.key] = (seen[question.set] - 0.5) / sizes[question.set]
            ordered.sort(key=lambda question: places[question.key])
        return ordered[: self.recipe.pairs.limit]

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
        identity = {**self.describe(checkpoint.model), "adapter": checkpoint.adapter_digest}
        own_tokenizer = checkpoint.adapter and tokenizer_digest(checkpoint.adapter)
        return identity | ({"tokenizer": own_tokenizer} if own_tokenizer else {})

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

    def likely(self, checkpoint: Checkpoint | None = None) -> Table[Likely]:
        """The enumerated answers, of the base model unless a checkpoint is given."""
        asked = self.samples("greedy", checkpoint).settings
        tree = {"rivals": self.rivals} if self.rivals else {}
        return self.table("samples/likely", Likely, "sample", **asked, floor=self.recipe.sample.floor, **tree)

    @cached_property
    def grouping(self) -> dict[str, Any]:
        """What determines which answers count as the same."""
        return self._grouping_of([*self.questions.train, *self.questions.dev, *self.questions.test])

    def _grouping_of(self, questions: Iterable[Question]) -> dict[str, Any]:
        mode = self.recipe.summarize.grouping
        uses_nli = mode == "entailment" or (mode == "auto" and any(one.format == "long" for one in questions))
        return {"mode": mode, "nli": self.describe(self.recipe.nli) if uses_nli else None}

    def grouper(self, models: ModelManager) -> Grouper:
        """Return what decides which answers are the same."""
        return cached_grouper(self, models)

    def written(self, name: str, checkpoint: Checkpoint | None = None, training: bool = False) -> Table[Summaries]:
        """Where a strategy's summaries are written out. They are recomputed each time, and never read back."""
        stem = name if name in STRATEGIES else "plugin"
        grouping = self._grouping_of(self.questions.train) if training else self.grouping
        settings = self._strategy_settings(name, checkpoint, training, grouping)
        return self.table(f"summaries/{stem}", Summaries, "summarize", **settings)

    def _strategy_settings(
        self, name: str, checkpoint: Checkpoint | None, training: bool, grouping: dict[str, Any]
    ) -> dict[str, Any]:
        options = self.recipe.summarize
        summarize = options.model_dump(include={"style", "max_answers"}) | {"grouping": grouping}
        source: Table[Any] = self.samples("teacher", checkpoint)
        if name == "tally":
            summarize["round_to"] = options.round_to if training else 1
        elif name == "exact":
            summarize["min_share"], source = options.min_share if training else 0, self.likely(checkpoint)
        elif name == "sample_and_summarize":
            summarize["summarizer"] = self.describe(options.summarizer or self.recipe.policy)
            summarize |= {"max_new_tokens": options.max_new_tokens, "wording": prompts.SUMMARY_WORDING}
        else:
            own = self.recipe.plugins.get(STRATEGIES.load(name).__name__, {})
            summarize |= {"strategy": STRATEGIES.identity(name), "options": own}
        return {"samples": source.settings, "summarize": summarize}

    def prompt_of(self, checkpoint: Checkpoint) -> SummaryPrompt:
        """Return the prompt that a checkpoint was trained on, or else the recipe's."""
        return checkpoint.usage.summary if checkpoint.usage else checkpoint.prompt or self.summary_prompt

    def one_pass(self, name: str, checkpoint: Checkpoint | None = None, attempts: int = 1) -> Table[Summaries]:
        """A checkpoint's own summaries: the greedy one, then `attempts - 1` sampled ones."""
        checkpoint = checkpoint or self.base
        summarize = {**self.prompt_of(checkpoint).model_dump(), "wording": prompts.SUMMARY_WORDING}
        if "answering" in summarize:
            summarize["answer_wording"] = prompts.ANSWER_WORDING
        drawn = {"attempts": attempts, "seed": self.recipe.seed} if attempts > 1 else {}
        policy = self.identity(checkpoint)
        return self.table(f"summaries/{name}", Summaries, "summarize", policy=policy, summarize=summarize, **drawn)

    def controls(self, checkpoint: Checkpoint | None = None) -> Table[Summaries]:
        """Where the summaries of the controls and the other baselines are written out."""
        tally, line = self.written("tally", checkpoint).settings, self.recipe.judge.wording.sample_line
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
        """The SFT training set. The evaluation questions are no part of what determines it."""
        return self.table(
            "data/sft",
            SftRow,
            "summarize",
            teacher=STRATEGIES.identity(self.teacher),
            shuffle_shares=self.recipe.summarize.shuffle_shares,
            targets=self._strategy_settings(self.teacher, None, True, self._grouping_of(self.questions.train)),
            summarize={**self.training_prompt.model_dump(), "wording": prompts.SUMMARY_WORDING},
            questions=self._training_digest,
        )

    @cached_property
    def _training_digest(self) -> str:
        keys = sorted((key_of(question), question.split) for question in self.questions.train)
        return f"{len(keys)} ({digest(keys)})"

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
