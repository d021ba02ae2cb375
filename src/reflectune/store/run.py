"""A run: a recipe and its folder. This module says what determines every table and adapter in it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from reflectune.common import UserError, digest, options_of
from reflectune.data.answers.finals import name_reply
from reflectune.data.question import Question
from reflectune.data.read import QuestionPool, load_questions
from reflectune.inference.generation import Completion, Generator
from reflectune.inference.identity import describe_model, model_revision, tokenizer_digest
from reflectune.inference.loading import auto_dtype
from reflectune.inference.manager import ModelManager
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import Recipe, with_dtype
from reflectune.settings.stages import AnswerPrompt, SummaryPrompt
from reflectune.settings.training import TRAINERS, trainer_name, trainer_settings
from reflectune.store.checkpoints import AdapterMetadata, Checkpoint, TrainerFolder, holds_adapter, locate
from reflectune.store.files import sole_writer
from reflectune.store.manifest import read_manifest
from reflectune.store.records import (
    DpoRow,
    Likely,
    Number,
    Samples,
    SampleSet,
    Score,
    SftRow,
    Summaries,
    TrainingRow,
    fill_numbers,
    key_of,
)
from reflectune.store.table import R, Table, differences, main_first
from reflectune.summaries import prompts
from reflectune.summaries.grouping import Grouper, read_finals
from reflectune.summaries.strategies import STRATEGIES

Row = TrainingRow | Mapping[str, Any]
NLI_PAIRS = 1024  # in a batch: enough to sort by length, and under a minute of a CPU to redo after a crash
_SHORT_TOKENS = 64  # a higher limit is taken to mean sentences or reasoning
_TRAINED_FIELDS = {"text_key", "prompt", "chat_template_kwargs", "completion", "chosen", "rejected"}
_TRAINED_FIELDS |= {"listed", "chosen_listed", "rejected_listed"}


def row_content(row: Row) -> dict[str, Any]:
    """Return what a trainer sees of a row, which is not the scores or sources of a pair."""
    if isinstance(row, TrainingRow):
        return row.model_dump(mode="json", include=_TRAINED_FIELDS if isinstance(row, SftRow | DpoRow) else None)
    if not isinstance(row, Mapping) or not isinstance(row.get("text_key"), str):
        raise UserError(
            "A trainer's row must be a dict with its question's text_key, which keeps that question out of sweeps; "
            "copy it from the question or from the run's own row."
        )
    return dict(row)


class Adapters:
    """Finds a run's adapters. Writes nothing itself. A `stage` is a built-in trainer's name or a plug-in's."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._root = run.folder / "adapters"

    def seeds(self, stage: str) -> tuple[int, ...]:
        """Return the seeds that a stage trains. Where a method here is given none, the first counts."""
        section = trainer_settings(self._run.recipe, stage)
        return section.seeds or (self._run.recipe.seed if section.seed is None else section.seed,)

    def trainer(self, stage: str) -> Any:
        """Return the built-in or plug-in that says what a stage trains on, and with which class of TRL's."""
        kind = TRAINERS.load(stage)
        if not all(hasattr(kind, part) for part in ("rows", "trainer_class")):
            raise UserError(f"{stage} is no trainer; make it a class with trainer_class, config_class and rows(run).")
        with TRAINERS.calling(stage):
            return kind()

    def rows(self, stage: str) -> Iterator[Row]:
        """Yield a stage's training rows, or stop with the command that makes them."""
        with TRAINERS.calling(stage):
            yield from self.trainer(stage).rows(self._run)

    def rows_digest(self, stage: str) -> str | None:
        """Return a digest of the rows' content, whatever their order, or `None` while they are not all there."""
        try:
            with TRAINERS.calling(stage):
                each = sorted(digest(row_content(row)) for row in self.rows(stage))
        except UserError:
            if stage not in TRAINERS:
                raise
            return None
        return digest(each)

    def training(self, stage: str, seed: int | None = None) -> TrainerFolder:
        """Return where a trainer's adapters are or will be.

        That is the variant's own folder, unless it has none and another folder holds the same training, finished.
        """
        seed = self.seeds(stage)[0] if seed is None else seed
        name = trainer_name(stage) + (f"-seed{seed}" if trainer_settings(self._run.recipe, stage).seeds else "")
        own = TrainerFolder(self._root / self._run.recipe.variant / name, self._training_settings(stage, seed))
        if own.stored_settings() is None:
            for folder in self._begun(stage):
                other = TrainerFolder(folder, own.settings)
                if other.is_finished and not other.has_other_rows(self.rows_digest(stage)):
                    return other
        return own

    def start_of(self, stage: str, seed: int | None = None) -> Checkpoint:
        """Return what a trainer starts from, which is also its reference: the same seed's adapter, if there is one."""
        seed = self.seeds(stage)[0] if seed is None else seed
        section = trainer_settings(self._run.recipe, stage)
        start, begun = getattr(section, "start", "base"), self._begun("sft")
        if start == "base" or (start == "auto" and not begun):
            return self._run.base
        if start not in ("auto", "sft"):
            seeded = f"{start}-seed{seed}"
            by_seed = (self._root / seeded).is_dir() and (section.seeds or not (self._root / start).is_dir())
            return self.named(seeded if by_seed else start)
        sft = self.training("sft", seed if seed in self.seeds("sft") else None)
        if sft.is_finished:
            return self.named(sft.folder.relative_to(self._root).as_posix())
        cause = "There is no finished SFT adapter"
        if begun:
            nearest = sft if sft.stored_settings() else TrainerFolder(begun[0], sft.settings)
            if changes := differences(nearest.stored_settings(), sft.settings):
                cause = f"The SFT adapter in {nearest.folder} was made with other settings ({'; '.join(changes[:3])})"
        raise UserError(
            f"{cause}; run `reflectune sft` with this recipe, or set {section.section}.start to base or to a name "
            "like main/sft."
        )

    def named(self, name: str) -> Checkpoint:
        """Return an adapter by its name in the run (`main/sft`, `main/dpo/step-20`) or by its folder."""
        folder = locate(name, self._run.folder, download=False)
        if not holds_adapter(folder):
            raise UserError(f"There is no adapter {name} in {self._root}; train it first, or give a folder.")
        local = self._run.recipe.policy.model_copy(update={"server": None})
        checkpoint = Checkpoint(name, local, folder, is_adapter=True)
        if checkpoint.usage and checkpoint.usage.base_revision != self._run.revision(local):
            raise UserError(
                f"{name} was trained on {checkpoint.usage.base_model} ({checkpoint.usage.base_revision}), "
                "which is not the recipe's policy; set policy.model and policy.revision to that."
            )
        return checkpoint

    def metadata(self, step: int | None = None) -> AdapterMetadata:
        policy = self._run.recipe.policy
        return AdapterMetadata(
            base_model=policy.model,
            base_revision=self._run.revision(policy),
            dtype=self._run.typed_dtype,
            thinking=policy.thinking,
            thinking_tokens=policy.thinking_tokens,
            answer=self._run.answer_prompt,
            summary=self._run.training_prompt,
            step=step,
        )

    def _begun(self, stage: str) -> list[Path]:
        names = (trainer_name(stage), f"{trainer_name(stage)}-seed*")
        return sorted(path.parent for name in names for path in self._root.glob(f"*/{name}/settings.json"))

    def _training_settings(self, stage: str, seed: int) -> dict[str, Any]:
        recipe, trainer = self._run.recipe, self.trainer(stage)
        section = trainer_settings(recipe, stage)
        loss = trainer.loss_settings(self._run) if stage in TRAINERS else {}
        settings = {trainer_name(stage): section.result_options() | loss, "seed": seed}
        start = self.start_of(stage, seed).adapter_digest
        settings |= {"start": start} if start else {"lora": recipe.lora.result_options()}
        if stage not in TRAINERS:
            settings |= {"trainer": TRAINERS.identity(stage), "policy": self._run.describe(recipe.policy)}
        return settings | (trainer.inputs(self._run) if hasattr(trainer, "inputs") else {})


class Entailments:
    """The NLI verdicts that grouping asks for, cached by pair. The groups themselves are worked out afresh."""

    def __init__(self, run: "Run", models: ModelManager) -> None:
        self._run, self._models = run, models

    @cached_property
    def _table(self) -> Table[Any]:
        return self._run.table(
            "summaries/entailment", Number, "summarize", nli=self._run.describe(self._run.recipe.nli)
        )

    def fill(self, answers: Mapping[Question, Sequence[str]]) -> None:
        """Group these answers in rounds: each question asks for its next pairs. Every process must call this."""
        wanted: list[tuple[str, str]] = []

        def stored(pairs: list[tuple[str, str]]) -> list[float]:
            wanted.extend(pair for pair in pairs if digest(*pair) not in self._table)
            return [self._table[digest(*pair)].value for pair in pairs]

        while True:
            with main_first():  # all must see the same verdicts, to want the same pairs
                self._table.refresh()
            for question, own in answers.items():
                with suppress(KeyError):
                    Grouper(self._run.grouping_mode, stored).labels(question, own)
            # With nothing wanted, this still merges what single calls have left.
            fill_numbers("entailment", self._table, wanted, self._models.entailment, NLI_PAIRS)
            if not wanted:
                return
            wanted.clear()

    def __call__(self, pairs: list[tuple[str, str]]) -> list[float]:
        """Return the verdicts on a few pairs. Any process may ask at any time: none waits for another."""
        table, added = self._table, self._run.entailed
        if missing := sorted({pair for pair in pairs if pair not in added and digest(*pair) not in table}):
            added.update(zip(missing, self._models.entailment(missing), strict=True))
            with sole_writer(table.folder, wait=True):  # a merge removes the folder of pending records
                table.add(Number(key=digest(*pair), value=added[pair]) for pair in missing)
        return [added[pair] if pair in added else table[digest(*pair)].value for pair in pairs]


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
        self.entailed: dict[tuple[str, str], float] = {}  # by this process, which spares indexing their table again
        self._readings: dict[tuple[Question, str], str] = {}
        self._tables: dict[Path, Table[Any]] = {}

    @cached_property
    def questions(self) -> QuestionPool:
        return load_questions(self.recipe.questions)

    @cached_property
    def finals(self) -> bool:
        """Whether replies are long, so that summaries are of their final answers. Other teachers sum up whole ones."""
        options, pool = self.recipe.summarize, self.questions
        if options.final_answers is not None:
            return options.final_answers
        long = any(one.format == "long" for one in pool.train or [*pool.dev, *pool.test])
        tallied = options.teacher in ("auto", "tally") and options.style == "shares"
        return tallied and (long or self.answer_prompt.max_new_tokens > _SHORT_TOKENS)

    @cached_property
    def teacher(self) -> str:
        """The strategy that writes the targets, with `auto` resolved."""
        options, pool = self.recipe.summarize, self.questions
        enumerable = any(map(self.can_enumerate, pool.train or [*pool.dev, *pool.test]))
        if options.teacher == "auto":
            return "exact" if enumerable and options.style == "shares" and options.round_to == 1 else "tally"
        if options.teacher == "exact" and not enumerable:
            raise UserError(
                "The exact teacher needs short answers from local weights, with thinking and final_answers off; "
                "set summarize.teacher to tally."
            )
        return options.teacher

    @property
    def share_scored(self) -> bool:
        """Whether the sweep measures the share score and skill."""
        return "shares" in self.recipe.sweep.columns and self.recipe.summarize.style == "shares"

    def can_enumerate(self, question: Question) -> bool:
        """Tell whether a question's likely answers can be computed, and need not be sampled."""
        policy = self.recipe.policy
        return not (policy.server or policy.thinking or self.finals or question.format == "long")

    def is_enumerated(self, question: Question) -> bool:
        """Tell whether the run has a question's exact answers: for its teacher, or for the sweep's share score."""
        asked = self.share_scored or "exact" in self.recipe.summarize.baselines
        return self.can_enumerate(question) and (self.teacher == "exact" or (asked and question.split != "train"))

    @cached_property
    def training_prompt(self) -> SummaryPrompt:
        """The prompt that adapters are trained on. A reflection follows the very prompt that gave the answers."""
        prompt, options = self.summary_prompt, self.recipe.summarize
        own_wording = prompt.instruction is not None or prompt.examples or prompt.style == "prose"
        finals = self.finals and self.teacher == "tally" and options.reflect and not self.recipe.policy.thinking
        if own_wording or not (finals or self.teacher == "exact"):
            return prompt
        reflection = {"alternatives": options.alternatives if options.reflect else None, "finals": finals}
        return prompt.model_copy(update={"answering": self.answer_prompt, **reflection})

    @property
    def reflects(self) -> bool:
        return self.training_prompt.reflects

    @property
    def sft_loss(self) -> str:
        if self.recipe.sft.loss != "auto":
            return self.recipe.sft.loss
        return "share" if self.reflects and not self.recipe.sft.tunes_trl_loss else "cross_entropy"

    @property
    def rivals(self) -> int:
        """How many first tokens, beside the greedy one, enumeration follows however rare they are."""
        return self.training_prompt.alternatives or 0

    @property
    def evaluation_questions(self) -> list[Question]:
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

    def answers(self, question: Question, name: SampleSet, checkpoint: Checkpoint | None = None) -> list[Completion]:
        """Return what summaries describe of one set: its replies or, after `read_replies`, their final answers."""
        replies = self.samples(name, checkpoint)[key_of(question)].completions
        if not self.finals:
            return replies
        reader = Grouper(reads=lambda pairs: [self._readings[pair] for pair in pairs])
        names = reader.names(question, [reply.text if reply.finish == "stop" else "" for reply in replies])
        return [Completion(name, reply.finish) for name, reply in zip(names, replies, strict=True)]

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
        mode = self.grouping_mode
        uses_nli = mode == "entailment" or (mode == "auto" and any(one.format == "long" for one in questions))
        grouping = {"mode": mode, "nli": self.describe(self.recipe.nli) if uses_nli else None}
        return grouping | ({"reader": self.recipe.summarize.reader} if self.finals else {})

    @property
    def grouping_mode(self) -> Literal["auto", "rule", "entailment"]:
        """Final answers are short, so the rules group them."""
        mode = self.recipe.summarize.grouping
        return "rule" if mode == "auto" and self.finals else mode

    def grouper(self, models: ModelManager, *, whole_replies: bool = False) -> Grouper:
        """Return what groups `answers` and the names in summaries, or else the replies as they were written."""
        reads = partial(self.read, lambda: models.writer(self.reader)) if whole_replies and self.finals else None
        return Grouper(self.grouping_mode, Entailments(self, models), reads)

    def read(self, reader: Callable[[], Generator], pairs: list[tuple[Question, str]]) -> list[str]:
        """Return the final answer of each question's sentence, and remember it for `answers`."""
        if new := [pair for pair in pairs if pair not in self._readings]:
            by_rule = self.recipe.summarize.reader == "rule"
            names = [name_reply(*pair) for pair in new] if by_rule else read_finals(reader(), new)
            self._readings.update(zip(new, names, strict=True))
        return [self._readings[pair] for pair in pairs]

    @property
    def reader(self) -> Checkpoint:
        """What is asked for the final answer of a sentence: the base model, with no room to think."""
        return Checkpoint("the reader", self.recipe.policy.model_copy(update={"thinking": False}))

    def written(self, name: str, checkpoint: Checkpoint | None = None, training: bool = False) -> Table[Summaries]:
        """Where a strategy's summaries are written out. They are recomputed each time, and never read back."""
        stem = name if name in STRATEGIES else "plugin"
        settings = self._strategy_settings(name, checkpoint, training)
        return self.table(f"summaries/{stem}", Summaries, "summarize", **settings)

    def _strategy_settings(self, name: str, checkpoint: Checkpoint | None, training: bool) -> dict[str, Any]:
        grouping = self._grouping_of(self.questions.train) if training else self.grouping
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
            own = options_of(name, self.recipe.plugins)
            summarize |= {"strategy": STRATEGIES.identity(name), "options": own}
        return {"samples": source.settings, "summarize": summarize}

    def prompt_of(self, checkpoint: Checkpoint) -> SummaryPrompt:
        """Return the prompt that a checkpoint was trained on, or else the recipe's."""
        return checkpoint.usage.summary if checkpoint.usage else checkpoint.prompt or self.summary_prompt

    def one_pass(self, checkpoint: Checkpoint, attempts: int = 1) -> Table[Summaries]:
        """A checkpoint's own summaries: the greedy one, then `attempts - 1` sampled ones."""
        summarize = {**self.prompt_of(checkpoint).model_dump(), "wording": prompts.SUMMARY_WORDING}
        if "answering" in summarize:
            summarize["answer_wording"] = prompts.ANSWER_WORDING
        drawn = {"attempts": attempts, "seed": self.recipe.seed} if attempts > 1 else {}
        policy = self.identity(checkpoint)
        return self.table("summaries/basic", Summaries, "summarize", policy=policy, summarize=summarize, **drawn)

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
            targets=self._strategy_settings(self.teacher, None, training=True),
            summarize={**self.training_prompt.model_dump(), "wording": prompts.SUMMARY_WORDING},
            questions=self._training_digest,
        )

    @cached_property
    def _training_digest(self) -> str:
        keys = sorted((key_of(question), question.split) for question in self.questions.train)
        return f"{len(keys)} ({digest(keys)})"

    def dpo_data(self) -> Table[DpoRow]:
        return self.table(
            "data/dpo",
            DpoRow,
            "pairs",
            sft=self.sft_data().settings,
            scores=self.scores().settings,
            pairs={**self.recipe.pairs.model_dump(), "rank_by": self.recipe.rank_by},
            start=self.adapters.start_of("dpo").adapter_digest,
        )
