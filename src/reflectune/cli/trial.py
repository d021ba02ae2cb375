"""A few seconds of each kind of model call on this machine, for a dry run's times and memory. Writes nothing.

Each kind is a method that prepares the call on some questions, and returns it to be timed.
"""

import math
import random
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model

from reflectune.confidence.estimator import Cache, Estimator, Passes, gather_evidence, needs_of
from reflectune.data.question import Question
from reflectune.eval.confidences import conditions_of
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.engine.teacher_forcing import answer_logprobs, shared_length
from reflectune.inference.generation import Completion, Request
from reflectune.inference.loading import blocks_of, input_device, is_out_of_memory, local_device
from reflectune.inference.manager import Backend, ModelManager
from reflectune.scoring.judging import JudgeInput
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.settings.stages import SummaryPrompt
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.run import Run
from reflectune.summaries.grouping import Grouper, read_finals
from reflectune.summaries.one_pass import summary_request, write_summaries
from reflectune.summaries.prompts import answer_messages, answer_request, summary_messages
from reflectune.summaries.shares import single_answer_shares

Questions = Sequence[Question]
Call = Callable[[], object]
Prepare = Callable[[Questions], Call]

JUDGED = 2  # summaries that the trial scores beside each reference
_LONG_ENOUGH = 1.0  # seconds of one call, after which no larger batch is tried
_TOO_LONG = 5.0  # the same for the first and smallest batch
_ROW_TOKENS = 1024
_PUNCTUATION = 6  # tokens round each answer of a summary


@dataclass(frozen=True)
class Cost:
    seconds: float  # for one question
    memory: float  # in bytes; infinite where it ran out


def obstacle(model: ModelSettings) -> str | None:
    """Return why a model cannot be tried. A dry run downloads no weights, and spends nothing on a server."""
    if getattr(model, "server", None):
        return f"{model.model} is behind a server"
    folder = Path(model.model)
    if not folder.is_dir():
        folder = Path(hf_hub_download(model.model, "config.json", revision=model.revision)).parent
    size = max(sum(path.stat().st_size for path in folder.glob(files)) for files in ("*.safetensors", "*.bin"))
    if not size:
        return f"{model.model} is not here yet; `hf download {model.model}` fetches it"
    on_gpu = torch.cuda.is_available()
    free = torch.cuda.mem_get_info(local_device())[0] if on_gpu else psutil.virtual_memory().available
    size *= 2 if model.dtype == "float32" else 1  # most are stored in 16 bits
    if size > free and not (model.device_map or model.load_in_4bit):
        return f"{model.model} takes about {size / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free"
    return None


class Trial:
    """The run's models, and the answers that they have given so far, which later calls are about."""

    def __init__(self, run: Run) -> None:
        self._run, self._models = run, ModelManager(run.recipe.nli)
        self._drawn: dict[Question, list[Completion]] = {}
        self.loading: dict[str, float] = {}  # seconds, by model

    def measure(self, prepare: Prepare, model: ModelSettings, questions: Questions, sizes: Sequence[int]) -> Cost:
        """Time the call on batches of these sizes, until one takes long enough, and extrapolate to the last size."""
        if model.model not in self.loading:
            start = time.perf_counter()
            self._models.model(model)
            self.loading[model.model] = time.perf_counter() - start
        drawn = random.Random(0).sample(list(questions), min(len(questions), max(sizes)))
        on_gpu, timed = torch.cuda.is_available(), []
        for size in sorted({min(size, len(drawn)) for size in sizes}):
            try:
                call = prepare(drawn[:size])
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats()
                start = time.perf_counter()
                call()
                if on_gpu:
                    torch.cuda.synchronize()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return Cost(math.nan, math.inf)
            timed.append((size, seconds := time.perf_counter() - start))
            # A GPU's first call also warms its kernels up.
            if seconds > (_LONG_ENOUGH if len(timed) > 1 else math.inf if on_gpu else _TOO_LONG):
                break
        # A batch has a fixed cost, its shared prefix and reading the weights, so each further question is cheaper.
        fewer, sooner = timed[-2] if len(timed) > 1 else (0, 0)
        further = min(max((seconds - sooner) / (size - fewer), seconds / size / 4), seconds / size)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        memory = torch.cuda.max_memory_allocated() if on_gpu else resident
        return Cost((seconds + further * (len(drawn) - size)) / len(drawn), memory)

    def enumerate(self, questions: Questions) -> Call:
        run = self._run
        requests = [answer_request(one, run.answer_prompt) for one in questions]
        lm = self._models.model(run.recipe.policy)
        return partial(enumerate_answers, lm, requests, run.recipe.sample.floor, run.rivals)

    def sample(self, count: int, questions: Questions) -> Call:
        seeds = [None] if count == 1 else range(count)
        requests, policy = [answer_request(one, self._run.answer_prompt, seeds) for one in questions], self._backend()

        def draw() -> None:
            for question, replies in zip(questions, policy.generate(requests), strict=True):
                self._drawn[question] = max(self._drawn.get(question, []), replies, key=len)

        return draw

    def answers(self, questions: Questions, count: int = 1) -> list[list[Completion]]:
        """Return answers for each question. Another question's cost as much to read as its own, so they are reused."""
        if not any(len(own) >= count for own in self._drawn.values()):
            self.sample(count, questions[:2])()
        enough = cycle(own[:count] for own in self._drawn.values() if len(own) >= count)
        return list(islice(enough, len(questions)))

    def generate(self, model: GeneratorSettings, request: Callable[..., Request], questions: Questions) -> Call:
        requests = [*map(request, questions, self.answers(questions, self._run.recipe.sample.teacher))]
        return partial(self._backend(model).generate, requests)

    def summarize(self, prompt: SummaryPrompt, count: int, questions: Questions) -> Call:
        answered = zip(questions, self.answers(questions), strict=True)
        requests = [summary_request(one, prompt, answer, [None, *range(1, count)]) for one, (answer,) in answered]
        return partial(write_summaries, self._backend(), prompt, requests)

    def read(self, questions: Questions) -> Call:
        return partial(read_finals, self._backend(self._run.reader.model), self._items(questions))

    def force(self, model: ModelSettings, questions: Questions) -> Call:
        """One pass over a prompt and a given answer."""
        answers = [answer for _, answer in self._items(questions)]
        prompts = [answer_messages(one, self._run.answer_prompt) for one in questions]
        return partial(answer_logprobs, self._models.model(model), prompts, answers)

    def group(self, questions: Questions) -> Call:
        grouper = Grouper(self._run.grouping_mode, self._models.entailment)
        self._models.entailment([("", "")])  # which loads the model
        drawn = list(zip(questions, self.answers(questions, self._run.recipe.sample.teacher), strict=True))
        return lambda: [grouper.labels(question, [one.text for one in own]) for question, own in drawn]

    def rate(self, estimators: Sequence[Estimator], questions: Questions) -> Call:
        passes = self.passes(self._backend(), needs_of(estimators), Cache())
        return partial(gather_evidence, estimators, self._items(questions), passes)

    def passes(self, backend: Any, needs: frozenset[str], cached: Any) -> Passes:
        prompt, settings = self._run.answer_prompt, self._run.recipe.confidence
        return Passes(backend, prompt, settings, conditions_of(self._run).sampling, Grouper(), needs, cached)

    def judge(self, questions: Questions) -> Call:
        recipe, tasks = self._run.recipe, []
        lines = recipe.sample.conditioning
        for question, own in zip(questions, self.answers(questions, lines + recipe.sample.held_out), strict=True):
            texts = [one.text for one in own]
            shown = cycle(JudgeInput(kind, question.text, lines, recipe.judge.wording) for kind in recipe.score_kinds)
            names = [f"{texts[0]}{number}" for number in range(JUDGED)]
            summaries = [str(next(shown).text(name, single_answer_shares(name))) for name in names]
            tasks.append(ScoreTask(question.text, texts[:lines], texts[lines:], summaries))
        return partial(selfreflect, self._models.model(recipe.judge), tasks, recipe.judge)

    def train(self, stage: str, checkpointing: bool | None, questions: Questions) -> Call:
        """Pass as many tokens forward and back as these questions' rows have, with their shared prefix once."""
        run, recipe, prompt = self._run, self._run.recipe, self._run.training_prompt
        answers, lm = self._items(questions), self._models.model(recipe.policy)
        prompts = [lm.chat.encode(summary_messages(one, prompt)) for one in questions]
        answer = fmean(len(lm.chat.tokenize(text)) for _, text in answers)
        named = 1 + prompt.alternatives if prompt.alternatives is not None else recipe.summarize.max_answers
        reply = min(named * ((3 if run.finals else answer) + _PUNCTUATION), prompt.max_new_tokens)
        trained = math.ceil(len(questions) * reply * (2 if stage == "dpo" else 1))
        # A question's rows lie side by side, and share its prompt too.
        sharing = recipe.pairs.per_question if stage == "dpo" and run.reflects else 1
        shared = shared_length(prompts)
        own = sum(len(one) - shared for one in prompts) / sharing + len(questions) * answer * prompt.finals
        total = shared + own + trained
        rows = math.ceil(total / min(_ROW_TOKENS, lm.window or math.inf))
        tokens = torch.randint(100, (rows, int(total / rows)), device=input_device(lm.model))

        blocks = lm.model.config.get_text_config().num_hidden_layers
        frozen = blocks - max(1, round(recipe.lora.layers * blocks))
        model: Any = get_peft_model(lm.model, LoraConfig(**recipe.lora.model_dump(mode="json", exclude={"layers"})))
        self._models.release()  # which must not hand this one out again
        for block in blocks_of(lm.model)[:frozen]:
            block.requires_grad_(False)
        if torch.cuda.is_available() if checkpointing is None else checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.AdamW(weight for weight in model.train().parameters() if weight.requires_grad)

        def step() -> None:
            forward = partial(model, tokens, logits_to_keep=math.ceil(trained / rows), use_cache=False)
            if stage != "sft":  # the reference
                with torch.no_grad():
                    forward()
            forward().logits.float().logsumexp(-1).mean().backward()
            optimizer.step()

        return step

    def _items(self, questions: Questions) -> list[tuple[Question, str]]:
        return [(one, answer.text or "?") for one, (answer,) in zip(questions, self.answers(questions), strict=True)]

    def _backend(self, model: GeneratorSettings | None = None) -> Backend:
        """Return a model that is loaded already, so that no call's time holds the loading."""
        checkpoint = Checkpoint("base", model or self._run.recipe.policy)
        self._models.model(checkpoint.model)
        return self._models.backend(checkpoint)
