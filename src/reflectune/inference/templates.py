"""Make a chat template give the same prompt every day, and keep the model from thinking when it is not to.

The template itself is amended, so that trainers and exported tokenizers render what the sampler does. Without the
options of `template_options`, an amended template renders as the original.
"""

import json
import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from reflectune.errors import UserError, first_line
from reflectune.inference.marks import MARKS

AMENDED = "{# amended by reflectune #}"
_DAY = datetime(2024, 7, 26)  # the default of Llama 3's templates
_USER = {"role": "user", "content": "QUERY"}
_REPLY = {"role": "assistant", "content": "PROBE"}
_DATE_FIELD = re.compile(r"%-?[aAbBcdDeFHIjmMpSTxXyYzZ]")
_TRACE_TAG = re.compile(
    r"[<\[](?![^<\[]*(/|end|stop|no_?think))[^<\[\s]*(think|thought|reason)[^<\[\s]*[>\]]\s*$", re.I
)


def template_options(tokenizer: Any, *, thinking: bool) -> dict[str, Any]:
    """Return the options that fix the date, and that turn thinking on or off by whichever switch the template reads."""
    options = {"enable_thinking": thinking, "date_string": _DAY.strftime("%d %b %Y")}
    template = tokenizer.get_chat_template()
    if "add_summary_prompt" in template:  # an export's template, which would add it to the rater's prompt too
        options["add_summary_prompt"] = False
    switches: list[tuple[str, Any, Any]] = [("thinking", False, True)] if "thinking" in template else []
    if re.search(r"""["']none["']""", template):  # others print any effort, or take only some that all think
        switches.append(("reasoning_effort", "none", "high"))
    for name, off, on in switches:
        try:
            if _render(tokenizer, [_USER], options | {name: off}) != _render(tokenizer, [_USER], options | {name: on}):
                return options | {name: on if thinking else off}
        except TemplateError:
            continue
    return options


def open_trace(prompt: str) -> str | None:
    """Return the mark by which a prompt ends inside a trace, if it does."""
    known = next((mark for mark in MARKS if prompt.rstrip().endswith(mark)), None)
    unknown = _TRACE_TAG.search(prompt[-64:])
    return known or (unknown[0].strip() if unknown else None)


def amend(tokenizer: Any) -> None:
    """Fix the date and close an open trace in the tokenizer's template, where that is needed. Idempotent."""
    template = original = tokenizer.get_chat_template()
    options = template_options(tokenizer, thinking=False)
    try:
        prompt = _render(tokenizer, [_USER], options)
    except (TemplateError, TypeError) as error:
        cure = "correct it, or name another model"
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} fails ({first_line(error)}); {cure}."
        ) from error
    if _USER["content"] not in prompt:
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} leaves out messages that are plain text; "
            "add a chat_template.jinja that takes them to its folder."
        )
    if AMENDED in template:
        return
    if "strftime_now" in template:
        dated = _fixed_clock(template) + template
        if "date_string" not in template or _render(tokenizer, [_USER], options | {"chat_template": dated}) != prompt:
            template = dated
    if lead := _lead_to_answer(tokenizer, prompt, options):
        condition = "add_generation_prompt and enable_thinking is defined and not enable_thinking"
        text = json.dumps(lead, ensure_ascii=False)
        template = template.removesuffix("\n") + "{% if " + condition + " %}{{ " + text + " }}{% endif %}"
    if template != original:
        template = f"{AMENDED}\n{template}"
        several = isinstance(tokenizer.chat_template, dict)
        tokenizer.chat_template = tokenizer.chat_template | {"default": template} if several else template


def _fixed_clock(template: str) -> str:
    """Return a macro that hides transformers' `strftime_now`, which no option can replace."""
    fields = sorted(set(_DATE_FIELD.findall(template)))
    filters = "".join(f" | replace('{field}', '{_DAY.strftime(field)}')" for field in fields)
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
    return "{% if date_string is defined %}" + macro + "{% endif %}\n"


def _lead_to_answer(tokenizer: Any, prompt: str, options: dict[str, Any]) -> str:
    """Return what must follow the prompt so that the answer comes next: a trace's end, or a channel's name."""
    whole = tokenizer.apply_chat_template([_USER, _REPLY], tokenize=False, **options)
    lead, found, _ = whole.removeprefix(prompt).partition(_REPLY["content"])
    # Some templates write an empty trace into finished turns for a model that never thinks.
    if found and whole.startswith(prompt) and lead.strip() and not any(mark in lead for mark in MARKS):
        return str(lead)
    if (mark := open_trace(prompt)) in MARKS:
        return "\n" * prompt.endswith("\n") + MARKS[str(mark)] + "\n\n"
    return ""


def _render(tokenizer: Any, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options))
