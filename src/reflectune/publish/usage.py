"""The part of a model card that says how to use an export: in Python, with reflectune, and on a stock server."""

import json
import re
import shlex

from reflectune.inference.chat import Chat
from reflectune.publish.llama_cpp import GGUF_FILE
from reflectune.publish.release import Release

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
