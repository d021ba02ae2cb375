"""A dry run: the plan, the model calls that each stage would make, and their time and memory by a trial.

The counts come from the stages' own plans, strategies and confidences, which are asked with no model behind them.
"""

import glob
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoConfig

from reflectune.cli.trial import JUDGED, Cost, Prepare, Questions, Trial, obstacle
from reflectune.confidence.estimator import gather_evidence, load_estimator, needs_of
from reflectune.console import duration
from reflectune.data.question import Question
from reflectune.data_gen.sample import JUDGE_SETS, sample_plan, swept_strategies
from reflectune.eval.across_models import each_model
from reflectune.explanations.prompts import chain_request, words_request
from reflectune.inference.generation import Completion, Request
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.pipeline import check_models, is_trained, plan_text, planned_stages, trainers_in
from reflectune.scoring.grading import MODEL_GRADERS, grader_name
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import Recipe
from reflectune.settings.stages import SummaryPrompt
from reflectune.settings.training import trainer_name, trainer_settings
from reflectune.store.manifest import is_run
from reflectune.store.records import SampleSet, key_of
from reflectune.store.run import Run
from reflectune.store.table import world_size
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.strategies import load_strategy

_MEASURED = 2000  # questions whose prompts are tokenized; the others are taken to be like them
_CANDIDATES = 6  # beside the attempts: teacher, greedy, dropped, invented, swapped and scaled
_GENERATING = ("sample_and_summarize", "few_shot", "cot")  # the built-in strategies for which a model writes
_LIKE_GREEDY = {"hedged_greedy", "length", "probe", "repeated_greedy"}  # in the neutral layout they are one text
_ROWS_EACH = 9  # of a question whose replies are whole: the greedy one and eight samples
_STEPS = 5  # taken for a chain of thought
_BATCHES = (2, 8, 32, 128, 512)  # which a trial grows through


@dataclass
class Work:
    """Calls of one kind. `prepare` makes some for the trial, whose time for a question counts `repeats` times."""

    stage: str
    kind: str
    count: int
    bound: str  # "at most" or "about", where the count depends on what a model writes
    questions: Questions
    prepare: Prepare | None
    model: ModelSettings
    sizes: Sequence[int]
    repeats: float


class _Blank:
    """A model's record with nothing in it."""

    def __getattr__(self, _name: str) -> None:
        return None


class Budget:
    """Goes through a plan as the stages would. Samples and adapters that the run folder holds cost nothing."""

    def __init__(self, run: Run, plan: Sequence[str], processes: int = 1) -> None:
        self.run, self.recipe, self.trial = run, run.recipe, Trial(run)
        self._forcing = partial(self.trial.force, run.recipe.policy)
        self.work: list[Work] = []
        self.adapters: list[str] = []  # that the plan will write, by name
        self.processes = processes * world_size()  # those that the command would start, or those of its launch
        self._started, self._made = processes, set[tuple[object, str]]()
        for self._stage in plan:
            if trainers_in([self._stage]):
                self._train()
            elif self._stage != "report":
                getattr(self, f"_{self._stage}")()

    def _add(
        self, kind: str, questions: Questions, each: float, prepare: Prepare | None = None, **options: Any
    ) -> None:
        """Note `each` calls for every question. What the folder may have cached of them is not looked up."""
        bound, batch = options.get("bound", "at most" if is_run(self.run.folder) else ""), options.get("batch", 256)
        sizes = options.get("sizes") or [min(size, batch) for size in _BATCHES]
        model, repeats = options.get("model", self.recipe.policy), options.get("repeats", 1)
        if count := round(len(questions) * each):
            self.work.append(Work(self._stage, kind, count, bound, questions, prepare, model, sizes, repeats))

    def _new(self, what: object, questions: Questions, table: Any = ()) -> list[Question]:
        """Return the questions that have `what` neither from an earlier step of the plan nor in the table."""
        new = {key_of(one): one for one in questions if (what, key_of(one)) not in self._made}
        self._made.update((what, key) for key in new)
        return [one for key, one in new.items() if key not in table]

    def _draw(self, questions: Questions, sets_of: Callable[[Question], Sequence[SampleSet]], of: str = "base") -> None:
        run, sizes = self.run, {"greedy": 1, **self.recipe.sample.model_dump()}
        lacking: Counter[Question] = Counter()
        for name in ("greedy", "teacher", *JUDGE_SETS):
            wanted = [one for one in questions if name in sets_of(one) and sizes[name]]
            for question in self._new((of, name), wanted, run.samples(name) if of == "base" else ()):
                lacking[question] += sizes[name]
        for count in sorted(set(lacking.values()), reverse=True):
            own = [question for question in lacking if lacking[question] == count]
            self._add("answers", own, count, partial(self.trial.sample, count), bound="", batch=sizes["batch_size"])
            if run.finals and self.recipe.summarize.reader == "model":
                open_ended = [one for one in own if one.format not in ("number", "choice")]
                self._add("readings", open_ended, count, self.trial.read, bound="at most", repeats=count)

    def _enumerate(self, questions: Questions, of: str = "base") -> None:
        """An enumeration brings the greedy answer with it."""
        new = self._new((of, "likely"), questions, self.run.likely() if of == "base" else ())
        self._add("enumerations", new, 1, self.trial.enumerate, bound="", batch=8 * self.recipe.sample.batch_size)
        greedy = self._new((of, "greedy"), new, self.run.samples("greedy") if of == "base" else ())
        self._add("answers", greedy, 1, bound="")

    def _draw_planned(self, questions: Questions, of: str = "base") -> None:
        self._enumerate([*filter(self.run.is_enumerated, questions)], of)
        self._draw(questions, sample_plan(self.run), of)

    def _strategies(self, names: Sequence[str], questions: Questions, of: str = "base") -> None:
        options = self.recipe.summarize
        for name in (name for name in names if name in _GENERATING):
            model = (name == "sample_and_summarize" and options.summarizer) or self.recipe.policy
            prepare = partial(self.trial.generate, model, partial(self._request_of, name))
            self._add("summaries", self._new((of, name), questions), 1, prepare, model=model, batch=options.batch_size)
        if "probe" in names:
            read = self._new((of, "states"), [*self.run.questions.train, *questions])
            self._add("hidden states", read, 1, self._forcing)
        if self.run.grouping["nli"]:
            grouped = self._new((of, "nli"), questions)
            self._add("groupings by entailment", grouped, 1, self.trial.group, bound="at most")

    def _request_of(self, name: str, question: Question, samples: list[Completion]) -> Request:
        asked: list[Request] = []

        def generate(requests: Sequence[Request], **_: Any) -> list[Completion]:
            asked.extend(requests)
            return [Completion("", "stop") for _ in requests]

        inputs: Any = SimpleNamespace(settings=self.recipe.summarize, samples=lambda _: samples, generate=generate)
        load_strategy(name, {}).summarize([question], inputs)
        return asked[0]

    def _summaries(self, of: object, prompt: SummaryPrompt, questions: Questions, each: int = 1) -> None:
        new, prepare = self._new((of, "summaries", each), questions), partial(self.trial.summarize, prompt, each)
        self._add("summaries", new, each, prepare, batch=self.recipe.summarize.batch_size)

    def _score(self, questions: Questions, texts: float) -> None:
        """Equal texts are scored once."""
        self._add("judged questions", questions, 1)
        options = {"model": self.recipe.judge, "batch": 8, "repeats": (1 + texts) / (1 + JUDGED)}
        self._add("scores", questions, texts, self.trial.judge, bound="at most", **options)

    def _force(self, questions: Questions, named: int) -> None:
        """A named answer takes a pass only where it lies below the floor, as about a third of them do."""
        if self.recipe.summarize.style == "shares":
            enumerated = [*filter(self.run.is_enumerated, questions)]
            self._add("rare answers", enumerated, named, self._forcing, bound="at most", repeats=named / 3)

    def _sample(self) -> None:
        self._draw_planned([*self.run.questions.train, *self.run.evaluation_questions])

    def _summarize(self) -> None:
        run = self.run
        self._strategies([run.teacher], run.questions.train)
        if swept := swept_strategies(run):
            self._strategies(swept, run.evaluation_questions)
            self._summaries("base", run.summary_prompt, run.evaluation_questions)

    def _pairs(self) -> None:
        run, ranked, attempts = self.run, self.run.ranked_questions, self.recipe.pairs.attempts
        attempts = max(2, attempts) if run.reflects else attempts
        self._draw(ranked, lambda _: JUDGE_SETS)
        self._summaries("start", run.training_prompt, ranked, attempts)
        self._force(ranked, attempts * self._names + (0 if run.reflects else 2))
        self._score(ranked, attempts + (0 if run.reflects else _CANDIDATES))

    @property
    def _names(self) -> int:
        """The most answers that a trained summary names."""
        return 1 + self.run.rivals if self.run.reflects else self.recipe.summarize.max_answers

    def _train(self) -> None:
        run, stage, ranked = self.run, self._stage, self.run.ranked_questions
        if is_trained(run, stage):
            return
        settings = trainer_settings(self.recipe, stage).shared_among(self._started)
        batch, seeds = settings.batch * self.processes, run.adapters.seeds(stage)
        each = min(1 + self.recipe.sample.teacher, _ROWS_EACH) if run.training_prompt.finals else 1
        rows, pairs = len(run.questions.train) * each, self.recipe.pairs
        if stage == "dpo":
            possible = math.comb(max(2, pairs.attempts), 2) if run.reflects else pairs.per_question
            rows = len(ranked) * min(pairs.per_question, possible)
        elif stage == "grpo":
            rows = len(ranked) * self.recipe.grpo.num_generations
        fixed = max(0, int(getattr(settings, "max_steps", 0)))
        steps = fixed or math.ceil(settings.num_train_epochs * math.ceil(rows / batch))
        every = math.ceil(steps * settings.save_steps) if settings.save_steps < 1 else int(settings.save_steps)
        for seed in seeds:
            name = f"{self.recipe.variant}/{trainer_name(stage)}" + (f"-seed{seed}" if settings.seeds else "")
            self.adapters += [name, *(f"{name}/step-{step}" for step in range(every, steps, every))]

        trained, questions = len(seeds) * steps * batch, run.questions.train
        micro = settings.per_device_train_batch_size
        if stage == "grpo":
            self._draw(ranked, lambda _: JUDGE_SETS)
            group, times = self.recipe.grpo.num_generations, trained / len(ranked)
            prepare = partial(self.trial.summarize, run.training_prompt, group)
            self._add("summaries", ranked, times, prepare, bound="at most", repeats=times / group, batch=batch // group)
            options = {"model": self.recipe.judge, "repeats": times * (3 + group) / group / (1 + JUDGED), "batch": 8}
            self._add("scores", ranked, times * (2 + group) / group, self.trial.judge, bound="at most", **options)
        self._add(
            "steps",
            questions,
            len(seeds) * steps / len(questions),
            partial(self.trial.train, stage, settings.gradient_checkpointing),
            bound="" if fixed else "about" if ":" in stage else "at most",
            sizes=[1, micro] if torch.cuda.is_available() else [micro],
            repeats=trained / len(questions),
        )

    def _swept(self) -> list[str]:
        """Return the checkpoints that a sweep would find, but the base."""
        root, settings = self.run.folder / "adapters", self.recipe.sweep
        found = (path.relative_to(root).as_posix() for name in ("final", "step-*") for path in root.glob(f"*/*/{name}"))
        names = list(dict.fromkeys([*(name.removesuffix("/final") for name in found), *self.adapters]))
        if not settings.checkpoints:
            return [name for name in names if settings.snapshots or "/step-" not in name]
        named = [one for one in settings.checkpoints if not glob.has_magic(one) and one != "base"]
        for pattern in filter(glob.has_magic, settings.checkpoints):
            own = [name for name in names if fnmatch(name, pattern) and name.count("/") == pattern.count("/")]
            named += own or glob.glob(pattern, recursive=True)  # noqa: PTH207  a pattern may be absolute
        return list(dict.fromkeys(named))

    def _sweep(self) -> None:
        """Every checkpoint is taken to be asked as the recipe's own adapters are."""
        run, settings, questions = self.run, self.recipe.sweep, self.run.evaluation_questions
        strategies, swept, prompt = swept_strategies(run), self._swept(), run.training_prompt
        finalists = swept[: settings.finalists]
        answerers = ["base", *([] if prompt.answering else finalists)]
        if strategies:
            targets = ["base", *(swept if settings.target == "own" and not prompt.answering else [])]
            for name in targets:
                self._draw_planned(questions, name)
                self._strategies(strategies if name == "base" else [run.teacher], questions, name)
            self._summaries("base", run.summary_prompt, questions)
            for name in swept:
                self._summaries(name, prompt, questions)
            written = 2 + len(set(strategies) & set(_GENERATING))  # with the base model's own, and `borrowed`
            self._force(questions, len(swept) * self._names + written * self.recipe.summarize.max_answers)
            alike = {"neutral": len(_LIKE_GREEDY & set(strategies))}
            texts = sum(len(strategies) - alike.get(kind, 0) for kind in self.recipe.score_kinds) * len(targets)
            judged = [one for one in questions if one.key in run.judged_keys]
            self._score(judged, texts + (1 + len(swept)) * len(self.recipe.score_kinds))
        self._draw(questions, lambda _: ["greedy"])
        graded = [question for question in questions if question.answers]
        if "confidence" in settings.columns and graded:
            self._confidences(graded, answerers, finalists)
        for name in answerers if {"accuracy", "confidence"} & set(settings.columns) else ():
            self._draw(graded, lambda _: ["greedy"], name)
            self._grade(graded)
        for _ in answerers if "explanations" in settings.columns else ():
            self._explain([one for one in questions if one.split == "test"] or questions)

    def _confidences(self, graded: Questions, answerers: Sequence[str], finalists: Sequence[str]) -> None:
        run, recipe = self.run, self.recipe
        estimators = [load_estimator(name, recipe.plugins) for name in dict.fromkeys(recipe.sweep.confidences)]
        needs, passes = needs_of(estimators), set[str]()
        reading = [one for one in estimators if not one.needs & {"samples", "enumeration", "summary", "reflecting"}]

        def cached(name: str, _record: type, items: Sequence[Any], _make: Any, /, **settings: Any) -> list[Any]:
            passes.add(f"{name} {settings}")
            return [_Blank() for _ in items]

        gather_evidence(reading, [(graded[0], "?")], self.trial.passes(None, needs, cached))
        # A plug-in's function may be slow or paid for, so the trial leaves it out.
        rate = partial(self.trial.rate, [one for one in reading if ":" not in one.name])
        for name in answerers:
            self._draw(graded, lambda _: ["greedy", "teacher"] if "samples" in needs else ["greedy"], name)
            self._add("ratings", graded, len(passes), rate, batch=recipe.sweep.batch_size)
            if "enumeration" in needs:
                known = swept_strategies(run) and recipe.sample.floor == recipe.confidence.answer_floor
                unknown = [one for one in graded if not (known and name == "base" and run.is_enumerated(one))]
                self._add("ratings", unknown, 1, self.trial.enumerate, batch=recipe.sweep.batch_size)
        if "summary" in needs and recipe.summarize.style == "shares":
            self._summaries("base", run.summary_prompt, graded)
            for name in finalists:
                self._summaries(name, run.training_prompt, graded)
        if "reflecting" in needs and run.reflects:
            self._add("ratings", graded, len(finalists), self._forcing, repeats=len(finalists))

    def _grade(self, questions: Questions) -> None:
        model = self.recipe.grader or self.recipe.judge
        asked = [one for one in questions if grader_name(one) in MODEL_GRADERS]
        self._add("grades", asked, 1, partial(self.trial.force, model), bound="at most", model=model)

    def _explain(self, questions: Questions = ()) -> None:
        options, policy = self.recipe.explain, self.recipe.policy.model_copy(update={"thinking": False})
        questions = questions or [one for split in options.splits for one in getattr(self.run.questions, split)]
        whole = 1 + options.samples + options.paraphrases
        # The short replies: paraphrases, early answers, synonyms and erased words. Each costs about a `words` reply.
        short = options.paraphrases * options.paraphrase_rounds + (1 + _STEPS) * ("chain" in options.kinds)
        short += (whole + options.top_k + 2 + options.erasure_draws) * ("words" in options.kinds)
        for request, each in ((words_request, short), (chain_request, whole * ("chain" in options.kinds))):
            prepare = partial(self.trial.generate, policy, lambda one, _, ask=request: ask(one, options))
            self._add("explanation replies", questions, each, prepare, bound="about", repeats=each)
        self._grade([one for one in questions for _ in options.kinds])

    def calls(self, stage: str) -> str:
        counts, bounds = Counter[str](), defaultdict[str, str](str)
        for work in (work for work in self.work if work.stage == stage):
            counts[work.kind] += work.count
            bounds[work.kind] = max(bounds[work.kind], work.bound)
        return ", ".join(f"{bounds[kind]} {count:,} {kind}".strip() for kind, count in counts.items()) or "no calls"

    def costs(self) -> dict[str, Cost]:
        """Return each stage's seconds and peak memory. Trainers are tried last: they spoil the loaded model."""
        tried: dict[str, Cost] = {}
        stages: dict[str, list[Cost]] = defaultdict(list)
        for work in sorted(self.work, key=lambda work: (work.kind == "steps", work.model != self.recipe.policy)):
            if work.prepare:
                if (key := repr(work.prepare)) not in tried:
                    tried[key] = self.trial.measure(work.prepare, work.model, work.questions, work.sizes)
                seconds = tried[key].seconds * len(work.questions) * work.repeats / self.processes
                stages[work.stage].append(Cost(seconds, tried[key].memory))
        for stage, model in {(work.stage, work.model.model) for work in self.work if work.prepare}:
            stages[stage].append(Cost(self.trial.loading[model], 0))
        return {
            name: Cost(sum(one.seconds for one in own), max(one.memory for one in own)) for name, own in stages.items()
        }


def dry_run(recipe: Recipe, asked: Sequence[str] | None = None, processes: int = 1, trial: bool = True) -> str:
    """Return the plan, the splits, one rendered prompt and each stage's cost on these processes. Writes nothing."""
    if recipe.models:
        return "\n\n".join(dry_run(one, asked, processes, trial) for one in each_model(recipe))
    run = Run(recipe)
    plan = planned_stages(run, asked)
    if list(plan) == ["report"]:
        return f"{plan_text(run, plan)}, which calls no model."
    check_models(run, plan)
    pool, budget = run.questions, Budget(run, list(plan), processes)
    everything = [*pool.train, *pool.dev, *pool.test]
    counts = Counter((question.set, question.split) for question in everything)
    lines = [plan_text(run, plan), "", "Questions"]
    for name in dict.fromkeys(question.set for question in everything):
        lines.append(f"  {name}: {counts[name, 'train']} train, {counts[name, 'dev']} dev, {counts[name, 'test']} test")
    lines.append(f"  left out: {pool.repeats} repeats, {pool.overlap} that overlap with evaluation")
    lines.append(f"  without answers, so without accuracy: {sum(not one.answers for one in everything)}")

    chat = load_chat(recipe.policy, thinking=recipe.policy.thinking)
    config = from_pretrained(AutoConfig, recipe.policy).get_text_config()
    some = everything[:: math.ceil(len(everything) / _MEASURED)]
    if window := getattr(config, "max_position_embeddings", None):
        room = window - recipe.sample.max_new_tokens - (recipe.policy.thinking_tokens if recipe.policy.thinking else 0)
        too_long = [one for one in some if len(chat.encode(answer_messages(one, recipe.sample))) > room]
        example = f", such as {too_long[0].question[:60]!r}" if too_long else ""
        lines.append(f"  past the policy's window of {window} tokens: {len(too_long)} of {len(some)} measured{example}")
    lines.append(f"  teacher: {run.teacher}")
    lines += ["", "A prompt, as the policy sees it", chat.render(answer_messages(everything[0], recipe.sample))]
    lines += ["Model calls", *(f"  {stage}: {budget.calls(stage)}" for stage in plan if stage != "report")]
    if trial and budget.work:
        lines += ["", *_estimates(budget, list(plan))]
    return "\n".join(lines)


def _estimates(budget: Budget, plan: Sequence[str]) -> list[str]:
    models = {budget.recipe.policy, *(work.model for work in budget.work if work.prepare)}
    if why := next(filter(None, map(obstacle, models)), None):
        return [f"No trial, and so no times: {why}."]
    start, costs = time.monotonic(), budget.costs()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "this CPU"
    shared = f", shared among {budget.processes} such" if budget.processes > 1 else ""
    lines = [f"Time and peak memory, from a trial of {duration(time.monotonic() - start)} on {device}{shared}"]
    for stage, cost in ((stage, costs[stage]) for stage in plan if stage in costs):
        fits = f"{duration(cost.seconds)}, {cost.memory / 1e9:.1f} GB" if cost.memory < math.inf else None
        lines.append(f"  {stage}: {fits or 'out of memory; lower its batch size, or shard the model with zero3'}")
    total = sum(cost.seconds for cost in costs.values())
    return lines if math.isnan(total) else [*lines, f"  in all: {duration(total)}"]
