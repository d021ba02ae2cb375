"""A model card, and the facts that it states, gathered from a run and freed of local paths."""

import json
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from huggingface_hub import EvalResult, ModelCardData, hf_hub_download, metadata_load
from huggingface_hub.utils import httpx

from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator
from reflectune.data.question import Question
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Message
from reflectune.report.tables import KIND_NAMES, SPLIT_NAMES, interval, markdown, markdown_text, result_tables
from reflectune.settings.models import ModelSettings
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.training import TRAINERS
from reflectune.store.checkpoints import (
    AdapterMetadata,
    Checkpoint,
    TrainerFolder,
    is_commit,
    public_name,
    scrubbed,
    trainer_of,
)
from reflectune.store.records import Results
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_messages, summary_messages

_END = "{#- The model's own template follows. #}"
# Only what both Jinja2 and llama.cpp's engine know. Names start with rt_, to keep clear of the model's own.
_PRELUDE = """\
{#- Adds the summary prompt to a chat that lacks it, unless add_summary_prompt is false. -#}
{%- set rt_instruction = @INSTRUCTION@ -%}
{%- set rt_examples = @EXAMPLES@ -%}
{%- set rt_known = @KNOWN@ -%}
{%- set rt = namespace(add=(add_summary_prompt is not defined or add_summary_prompt), system="", turns=[]) -%}
{%- for rt_message in messages -%}
  {%- set rt_own = namespace(text="") -%}
  {%- if rt_message["content"] is string -%}
    {%- set rt_own.text = rt_message["content"] -%}
  {%- elif rt_message["content"] -%}
    {%- for rt_part in rt_message["content"] -%}
      {%- if rt_part["text"] is string -%}{%- set rt_own.text = rt_own.text + rt_part["text"] -%}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {%- if loop.first and (rt_message["role"] == "system" or not @TAKES_SYSTEM@) -%}
    {%- for rt_text in rt_known -%}
      {%- set rt_full = rt_text if @TAKES_SYSTEM@ else rt_text + "\\n\\n" -%}
      {%- if rt_full in rt_own.text -%}{%- set rt.add = false -%}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {%- if rt_message["role"] in ["system", "developer"] -%}
    {%- set rt.system = rt.system + ("\\n\\n" if rt.system and rt_own.text else "") + rt_own.text -%}
  {%- else -%}
    {%- set rt.turns = rt.turns + [rt_message] -%}
  {%- endif -%}
{%- endfor -%}
{%- if rt_examples and rt.turns | length > 2 and rt.turns[1]["content"] == rt_examples[1]["content"] -%}
  {%- if rt_examples[0]["content"] in rt.turns[0]["content"] -%}{%- set rt.add = false -%}{%- endif -%}
{%- endif -%}
{%- set rt.system = rt.system + ("\\n\\n" if rt.system and rt_instruction else "") + rt_instruction -%}
{%- set rt.turns = rt_examples + rt.turns -%}
{%- if rt.system and @TAKES_SYSTEM@ -%}
  {%- set rt.turns = [{"role": "system", "content": rt.system}] + rt.turns -%}
{%- elif rt.system and rt.turns and rt.turns[0]["content"] is string -%}
  {%- set rt.turns = [{"role": "user", "content": rt.system + "\\n\\n" + rt.turns[0]["content"]}] + rt.turns[1:] -%}
{%- endif -%}
{%- set messages = rt.turns if rt.add else messages -%}
"""


def prompt_messages(usage: AdapterMetadata, chat: Chat) -> list[Message]:
    """Return the messages that stand before a short question: the system message and the example turns."""
    return [
        message | {"content": chat.escape_special_tokens(message["content"])}
        for message in summary_messages(Question("?"), usage.summary)[:-1]
    ]


def standalone_template(usage: AdapterMetadata, chat: Chat) -> Any:
    """Return the tokenizer's template, or its templates by name, each opened by the summary prompt."""
    opening = prompt_messages(usage, chat)
    # A chat that opens with any instruction of this adapter comes from a client that knows the prompts.
    asked = [Question("?", format=form) for form in get_args(AnswerFormat)]
    chats = [summary_messages(one, usage.summary) for one in asked]
    chats += [answer_messages(one, usage.answer) for one in asked]
    known = {chat.escape_special_tokens(first["content"]) for first, *_ in chats if first["role"] == "system"}
    probe = [{"role": "system", "content": "?"}, {"role": "user", "content": "?"}]
    values = {
        "INSTRUCTION": "".join(one["content"] for one in opening if one["role"] == "system"),
        "EXAMPLES": [one for one in opening if one["role"] != "system"],
        "KNOWN": sorted(known),
        "TAKES_SYSTEM": chat.prepare(probe) == probe,
    }
    pieces = _PRELUDE.split("@")
    pieces[1::2] = [json.dumps(values[name], ensure_ascii=False) for name in pieces[1::2]]

    def opened(template: str) -> str:
        template = template.rpartition(_END)[2]  # an export that is exported again has one prompt
        defaults = [
            f"{{%- set {name} = {name} if {name} is defined else {json.dumps(value)} -%}}\n"
            for name, value in chat.template_options.items()
            if name in template
        ]
        return "".join([*pieces, *defaults, _END, template])

    own = chat.tokenizer.chat_template
    return {name: opened(one) for name, one in own.items()} if isinstance(own, dict) else opened(own)


GGUF_FILE = "model.gguf"
GgufType = Literal["float32", "float16", "bfloat16"]
_IN_EVERY_RECIPE = {"seed", "questions", "policy", "sample", "summarize", "lora", "plugins"}


@dataclass(frozen=True)
class TrainingFacts:
    """How an adapter was made, as far as the run can vouch for it."""

    questions: int | None
    sets: list[str]
    recipe: dict[str, Any] | None
    settings: dict[str, Any] | None  # what the trainer stored, where the run's recipe no longer leads to it


@dataclass(frozen=True)
class Release:
    """One exported checkpoint."""

    name: str
    repo: str | None
    merged: bool
    gguf: GgufType | None
    trained_here: bool  # if not, `usage` holds the prompts that a sweep would ask it with
    adapter_config: dict[str, Any]
    usage: AdapterMetadata
    base_on_hub: bool
    licence: dict[str, Any]  # the base's `license` keys, as its card has them
    training: TrainingFacts
    evaluation: Results | None

    @property
    def rank(self) -> int:
        """The adapter's largest rank."""
        return int(max([self.adapter_config.get("r") or 1, *(self.adapter_config.get("rank_pattern") or {}).values()]))

    @property
    def pinned_revision(self) -> str | None:
        """The base's commit. A base that was a local folder has none."""
        return self.usage.base_revision if is_commit(self.usage.base_revision) else None


def base_file(base: ModelSettings, name: str) -> Path | None:
    """Return a file of the base model's folder or repository, if it can be had."""
    if Path(base.model).is_dir():
        return path if (path := Path(base.model) / name).is_file() else None
    with suppress(httpx.HTTPError, OSError):
        return Path(hf_hub_download(base.model, name, revision=base.revision))
    return None


def base_licence(base: ModelSettings, base_id: str | None) -> dict[str, Any]:
    """Return what the base model's own card says of its licence, which may be nothing."""
    card = base_file(base, "README.md") or (base_file(ModelSettings(model=base_id), "README.md") if base_id else None)
    with suppress(ValueError, yaml.YAMLError):
        metadata = (metadata_load(card) if card else None) or {}
        found = {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)}
        if not str(found.get("license_link", "https://")).startswith("https://"):  # a file of the base's repository
            del found["license_link"]
        return found
    return {}


def training_of(run: Run, checkpoint: Checkpoint) -> TrainingFacts:
    """Give the run's recipe only if it leads to this adapter: a later stage may have stored another."""
    trained_on, folder = checkpoint.trained_on(), Path(str(checkpoint.adapter)).resolve().parent
    count = None if trained_on is None else len(trained_on)
    stage, in_a_run = trainer_of(folder), folder.parent.parent.name == "adapters"
    stored = TrainerFolder(folder, {}).stored_settings() if in_a_run or stage in TRAINERS else None
    with suppress(UserError):  # as when the question files have moved
        is_current = stored and stage in TRAINERS and stored.get("seed") in run.adapters.seeds(stage)
        if stored and is_current and stored == run.adapters.training(stage, stored["seed"]).settings:
            sets = sorted({one.set for one in run.questions.train if one.text_key in (trained_on or ())})
            later = set() if stage == "sft" else {"sft", "judge", "pairs"}
            sections = _IN_EVERY_RECIPE | later | {stage}
            recipe = run.recipe.model_dump(mode="json", include=sections, exclude_defaults=True)
            return TrainingFacts(count, sets, scrubbed(recipe), None)
    return TrainingFacts(count, [], None, scrubbed(stored))


def evaluation_of(results: Results | None, checkpoint: Checkpoint, name: str) -> Results | None:
    """Return the sweep's results of these very weights, under `name`, without those of other checkpoints."""
    if results is None:
        return None
    same = [one.name for one in results.systems if (one.identity or {}).get("adapter") == checkpoint.adapter_digest]
    if not same:
        return None
    own = next((one for one in same if one == results.best), same[0])
    ours = {own} | {one.name for one in results.systems if own in one.seeds}  # with the mean of its training's seeds
    kept = {one.name for one in results.systems if one.kind not in ("checkpoint", "seeds")} | ours
    # Checkpoints from outside the run are named by their paths.
    names = {
        one.name: public_name(one.name) for one in results.systems if one.folder and Path(one.folder).is_absolute()
    }
    names = {one.name: public_name(one.name) for one in results.systems if Path(one.name).is_absolute()} | names
    names[own] = name

    def renamed(item: Any, *fields: str) -> Any:
        return item.model_copy(update={one: names.get(getattr(item, one), getattr(item, one)) for one in fields})

    def reworded(text: str) -> str:
        for old in sorted(names, key=len, reverse=True):
            text = text.replace(old, names[old])
        return text

    parts = {
        "verdict": reworded(results.verdict if own == results.best else _verdict_of_another(results, own)),
        "warnings": [*map(reworded, results.warnings)],
        "systems": [renamed(one, "name") for one in results.systems if one.name in kept],
        "figures": [renamed(one, "system") for one in results.figures if one.system in kept],
        "comparisons": [renamed(one, "system", "against") for one in results.comparisons if one.system in ours],
        "calibrators": {name: results.calibrators[own]} if own in results.calibrators else {},
    }
    return renamed(results, "best", "runner_up", "subject").model_copy(update=parts)


def _verdict_of_another(results: Results, name: str) -> str:
    """The sweep's own verdict is about its best checkpoint, and must not be lent to this one."""
    chosen = (
        f"The sweep chose {results.best}, not this checkpoint." if results.best else "The sweep chose no checkpoint."
    )
    gain = results.figure(name, f"{results.kinds[0]}_gain") if results.kinds else None
    if gain is None or gain.value is None:
        if (skill := results.figure(name, "skill")) and skill.value is not None:
            caution = "It was not tested against the length and shuffled controls, so this may not be introspection."
            return f"{chosen} The skill of {name} is {interval(skill, 100, 0)}% on {skill.n} questions. {caution}"
        return f"{chosen} Its summaries were not scored."
    relation = "cannot be told apart from"
    if gain.low is not None and gain.high is not None and not gain.low <= 0 <= gain.high:
        relation = "beats" if gain.low > 0 else "is worse than"
    caution = " It was not tested against the controls, so this may be style alone." * (relation == "beats")
    return (
        f"{chosen} {name} {relation} the greedy answer on {gain.n} {SPLIT_NAMES[results.split]} questions: "
        f"its {KIND_NAMES[results.kinds[0]]} gain x 1000 is {interval(gain, 1000)}.{caution}"
    )


EXAMPLE_QUESTION = "Which city is the capital of Australia?"


def how_to_use(release: Release, chat: Chat, loader: str) -> list[str]:
    """Return the section's paragraphs. `loader` names the auto class of transformers that loads the model."""
    local = not release.base_on_hub and not release.merged
    asking = f'reflectune ask "{EXAMPLE_QUESTION}" --adapter {release.repo or "."}' + " --base BASE_FOLDER" * local
    plain = "It summarizes every question: plain answers come from the base model, with the adapter off. "
    return [
        "## Use",
        plain
        * bool(release.usage.summary.answering)
        + f"The chat template adds {'the prompt that it was trained on' if release.trained_here else 'the prompt'}, "
        "which is also in `prompt.json`, so send the question alone. Decode greedily. With `transformers`"
        + (" alone:" if release.merged else " and `peft` alone:"),
        code_block("python", _python(release, chat, loader, local)),
        "With reflectune, which adds the plain answer and a confidence, and serves them with `reflectune serve`:",
        code_block("sh", asking),
        *_servers(release, chat),
    ]


def code_block(language: str, code: str) -> str:
    """Fence code with more backticks than it holds in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def _template_options(chat: Chat) -> dict[str, object]:
    """Ours, without the one by which reflectune keeps an export's template from adding its prompt."""
    return {name: value for name, value in chat.template_options.items() if name != "add_summary_prompt"}


def _python(release: Release, chat: Chat, loader: str, local: bool) -> str:
    usage, revision = release.usage, release.pinned_revision
    limit = usage.summary.max_new_tokens + usage.thinking_tokens * usage.thinking
    pin = f', revision="{revision}"' if revision else ""
    loading = [
        f"base = {loader}.from_pretrained({json.dumps(usage.base_model)}{pin})" + "  # the base model's folder" * local,
        "model = PeftModel.from_pretrained(base, name)",
    ]
    options = ", ".join(f"{key}={value!r}" for key, value in _template_options(chat).items())
    lines = [
        *["from peft import PeftModel"] * (not release.merged),
        f"from transformers import {loader}, AutoTokenizer",
        "",
        f'name = "{release.repo or "."}"',
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        *([f"model = {loader}.from_pretrained(name)"] if release.merged else loading),
        "",
        f'messages = [{{"role": "user", "content": "{EXAMPLE_QUESTION}"}}]',
        "inputs = tokenizer.apply_chat_template(",
        '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt",',
        *[f"    {options},"] * bool(options),
        ")",
        f"output = model.generate(**inputs, max_new_tokens={limit}, do_sample=False, repetition_penalty=1.0)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)


def _servers(release: Release, chat: Chat) -> list[str]:
    here, revision, template = release.repo or ".", release.pinned_revision, str(chat.tokenizer.chat_template)
    named = {name: value for name, value in _template_options(chat).items() if name in template}
    options = shlex.quote(json.dumps(named)) if named else ""
    if not release.merged and release.adapter_config.get("target_parameters"):
        return [
            "This adapter changes fused parameters, such as a mixture's experts, which servers lay out in their own "
            "ways. To serve it, export it again with `reflectune publish --merge`."
        ]
    vllm = ["vllm serve", here, "--served-model-name reflectune"]
    if not release.merged:
        rank = max(8, 2 ** (release.rank - 1).bit_length())  # vLLM takes powers of two
        base = shlex.quote(release.usage.base_model) if release.base_on_hub else "BASE_FOLDER"
        vllm = ["vllm serve", base, f"--revision {revision}" * bool(revision), f"--enable-lora --max-lora-rank {rank}"]
        vllm.append(f"--lora-modules reflectune={here} --chat-template chat_template.jinja")
    vllm += ["--generation-config vllm", options and f"--default-chat-template-kwargs {options}"]
    commands = [" ".join(filter(None, vllm))]
    if release.gguf:
        llama = f"llama-server --model {GGUF_FILE} --alias reflectune --temp 0"
        commands.append(llama + f" --chat-template-kwargs {options}" * bool(options))
    return [
        "On a stock server, send the question at temperature 0 to the model `reflectune`. It gives the summary, and no "
        "confidence. File names are those of this export. These weights have not been tried on a server.",
        code_block("sh", "\n".join(commands)),
    ]


_IN_METADATA: dict[tuple[str, str | None], str] = {
    **{(kind, None): f"SelfReflect, {name} (lower is better)" for kind, name in KIND_NAMES.items()},
    **{(f"{kind}_gain", None): f"SelfReflect gain over greedy, {name}" for kind, name in KIND_NAMES.items()},
    ("share_score", None): "Share score of the stated shares",
    ("skill", None): "Skill (0 is a hedged greedy answer, 1 the teacher)",
    ("total_variation", None): "Total variation of stated shares (lower is better)",
    ("share_spearman", None): "Spearman of stated and true shares",
    ("accuracy", None): "Accuracy",
    ("auroc", "combined"): "AUROC of the combined confidence",
    ("auroc", "eagle"): "AUROC of EAGLE",
    ("ece", "eagle_calibrated"): "ECE of calibrated EAGLE (lower is better)",
    ("brier", "eagle_calibrated"): "Brier score of calibrated EAGLE (lower is better)",
}


def model_card(release: Release, chat: Chat, loader: str, calibrator: Calibrator | None) -> str:
    """Return the text of `README.md`. The verdict comes first, whatever it is. `loader` names the auto class."""
    usage, results = release.usage, release.evaluation
    what = "A model with a merged LoRA adapter" if release.merged else "A LoRA adapter"
    origin = "trained with reflectune" if release.trained_here else "trained elsewhere, which reflectune asks"
    verdict = results.verdict if results else "These weights have not been evaluated: nothing shows that they work."
    sections = [
        f"---\n{_metadata(release).to_yaml()}\n---",
        f"# {markdown_text(release.repo or release.name)}",
        f"{what} on {markdown_text(usage.base_model)}, {origin} to say in one pass which answers it "
        "would give to a question, and how often.",
        f"**{markdown_text(verdict)}**",
        "\n".join(f"- {markdown_text(warning)}" for warning in (results.warnings if results else ())),
        *how_to_use(release, chat, loader),
        *(_results(results, release) if results else ()),
        *_training(release),
        *_limits(release, calibrator),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _metadata(release: Release) -> ModelCardData:
    results, figures = release.evaluation, []
    for one in results.figures if results else ():
        title = _IN_METADATA.get((one.metric, one.method))
        if results and title and (one.system, one.split) == (release.name, results.split) and one.value is not None:
            figures.append(
                EvalResult(
                    task_type="question-answering",
                    dataset_type=re.sub(r"[^\w.-]+", "-", one.set, flags=re.ASCII),
                    dataset_name=one.set,
                    dataset_split=one.split,
                    metric_type="_".join(filter(None, (one.method, one.metric))),
                    metric_name=title,
                    metric_value=one.value,
                    metric_args={"low": one.low, "high": one.high, "n": one.n},
                )
            )
    base: dict[str, Any] = {}
    if release.base_on_hub:
        relation = "finetune" if release.merged else "adapter"
        base = {"base_model": release.usage.base_model, "base_model_relation": relation}
    return ModelCardData(
        model_name=release.repo or release.name,
        library_name="transformers" if release.merged else "peft",
        pipeline_tag="text-generation",
        tags=["reflectune", "uncertainty", "lora"],
        eval_results=figures or None,
        **base,
        **release.licence,
    )


def _results(results: Results, release: Release) -> list[str]:
    parts = ["## Results"]
    if judge := results.provenance.get("judge"):
        parts.append(
            f"The judge was {markdown_text(public_name(judge['model']))} (revision {judge['revision']}) at "
            f"temperature {judge['temperature']:g}. SelfReflect scores compare only under one judge and wording."
        )
    else:
        parts.append("This sweep used no judge, so it has no SelfReflect scores.")
    if results.figure(release.name, "share_score"):
        shuffled = any(one.kind == "control" and one.folder for one in results.systems)
        parts.append(
            "The share score and skill need no judge: they measure the stated shares against the true ones. Three "
            "controls have the style alone: `hedged_greedy` gives every greedy answer one share, `length` sets it by "
            "the answer's length, and a shuffled control is trained on other questions' shares."
            + " No shuffled control was in this sweep."
            * (not shuffled)
        )
    if release.merged:
        parts.append("These figures are the adapter's, before merging, which rounds the weights.")
    return [*parts, *map(markdown, result_tables(results))]


def _training(release: Release) -> list[str]:
    usage, training = release.usage, release.training
    revision = f"at revision `{usage.base_revision}`"
    if not release.pinned_revision:
        revision = f"from a local copy whose files have the digest `{usage.base_revision}`; no Hub revision is known"
    data = "not recorded" if training.questions is None else f"{training.questions} questions"
    if training.sets:
        data += f" of {markdown_text(', '.join(training.sets))}; the targets are made from the base model's own answers"
    licence = ", ".join(markdown_text(str(value)) for value in release.licence.values())
    step = "" if usage.step is None else f", after {usage.step} steps"
    facts = [
        f"- Checkpoint: {markdown_text(release.name)}{step}.",
        f"- Base model: {markdown_text(usage.base_model)}, {revision}.",
        f"- The base model's licence: {licence or 'none was found on its card, so look it up before you use this'}.",
        f"- Data: {data}.",
    ]
    parts = ["## Training", "\n".join(facts)]
    if training.recipe is not None:
        parts += ["The recipe, without defaults and with paths cut to their last part:", _yaml(training.recipe)]
    elif training.settings is not None:
        parts += ["The settings that the trainer recorded:", _yaml(training.settings)]
    return parts


def _limits(release: Release, calibrator: Calibrator | None) -> list[str]:
    confidence = "No calibration was fitted, so its confidence is no probability."
    if calibrator and calibrator.headline in calibrator.uninformative:
        confidence = "Its confidence is not calibrated: the fitted map was not shown to beat a constant."
    elif calibrator and calibrator.inputs:
        used = markdown_text(" and ".join(calibrator.inputs)) if calibrator.headline == "combined" else "EAGLE"
        confidence = (
            f"Its confidence, from {used}, was calibrated on {calibrator.fitted_on} development questions, "
            "and does not carry over to other kinds of question."
        )
    limits = [
        "A stated share is meant to say how often the model would give an answer, not how likely that answer is to be "
        "true. The model can be consistently wrong.",
        "The summary describes the base model's answers. Plain answers and confidences come from the base model, "
        "so accuracy and calibration are the base model's."
        if release.usage.summary.answering
        else "Training changes the answers that the summary describes. Reflectune trains on the base model's.",
        "Nothing is known of other prompts, languages or kinds of question than those named here.",
        "Small judges notice which answers a summary names far better than its percentages, and reward layout.",
        confidence,
    ]
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]


def _yaml(values: dict[str, Any]) -> str:
    return code_block("yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True).rstrip())
