"""Put an adapter's summary prompt into its chat template, so that a stock server needs nothing else."""

import json
from typing import Any, get_args

from reflectune.data.questions.question import Question
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Message
from reflectune.settings.formats import AnswerFormat
from reflectune.store.checkpoints import AdapterMetadata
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
