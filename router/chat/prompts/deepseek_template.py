"""A chat template for DeepSeek-V3.2, whose checkpoint gives its format only as Python code."""
# ruff: noqa: RUF001, since DeepSeek's markers have full-width bars

import json
import re
from pathlib import Path

from baton.hub.model_dir import DEEPSEEK_ENCODING
from router.chat.prompts.template_probe import THINK, THINK_END

_SCHEMAS = "{tool_schemas}"
_PLACEHOLDERS = {
    "{dsml_token}": "｜DSML｜",
    "{thinking_start_token}": THINK,
    "{thinking_end_token}": THINK_END,
}
_PUBLISHED = re.compile(r'^tools_system_template\b[^"\n]*"""(.*?)"""', re.I | re.M | re.S)
# For a copy of the checkpoint that lacks `DEEPSEEK_ENCODING`.
_INSTRUCTIONS = """## Tools

To call functions, end your reply with a block in this form, with one invoke for each call:
<{dsml_token}function_calls>
<{dsml_token}invoke name="NAME">
<{dsml_token}parameter name="KEY" string="true">text, with no quotes</{dsml_token}parameter>
<{dsml_token}parameter name="KEY" string="false">any other value, as JSON</{dsml_token}parameter>
</{dsml_token}invoke>
</{dsml_token}function_calls>

The results come back inside <function_results> tags. Each function is given with its JSON Schema:
<functions>
{tool_schemas}
</functions>
"""

# There is no turn for tool results: they follow the calls, and the assistant goes on after them.
# The tag that opens or closes its reasoning comes right after a user's message or the results.
# A client may have left the reasoning in the content, between its tags.
_CONVERSATION = r"""
{%- set at = namespace(last_user=-1, is_thinking=false) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set at.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{{- bos_token }}
{%- if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}
{%- if tools %}
  {{- '\n\n' ~ before_schemas }}
  {%- for tool in tools %}{{ '\n' * (not loop.first) ~ tool.function | tojson }}{% endfor %}
  {{- after_schemas }}
{%- endif %}
{%- for m in messages %}
  {%- set next = {} if loop.last else loop.nextitem %}
  {%- set lead = '' %}
  {%- if m.role == 'user' %}
    {{- '<｜User｜>' ~ m.content }}
    {%- set lead = '<｜Assistant｜>' %}
  {%- elif m.role == 'tool' %}
    {%- if loop.first or loop.previtem.role != 'tool' %}{{ '\n\n<function_results>' }}{% endif %}
    {{- '\n<result>' ~ m.content ~ '</result>' }}
    {%- if next.role != 'tool' %}{{ '\n</function_results>' }}{% set lead = '\n\n' %}{% endif %}
  {%- elif m.role == 'assistant' %}
    {%- set inline, _, content = m.content.rpartition('</think>') %}
    {%- set reasoning = m.reasoning_content or inline.split('<think>')[-1] %}
    {%- if at.is_thinking %}{{ reasoning ~ '</think>' }}{% endif %}
    {{- content }}
    {%- if m.tool_calls %}
      {{- '\n\n<｜DSML｜function_calls>\n' }}
      {%- for call in m.tool_calls %}
        {{- '<｜DSML｜invoke name="' ~ call.function.name ~ '">' }}
        {%- for key, value in call.function.arguments | items %}
          {{- '\n<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson }}
          {{- '">' ~ (value if value is string else value | tojson) ~ '</｜DSML｜parameter>' }}
        {%- else %}
          {{- '\n' }}
        {%- endfor %}
        {{- '\n</｜DSML｜invoke>\n' }}
      {%- endfor %}
      {{- '</｜DSML｜function_calls>' }}
    {%- endif %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- elif not loop.first %}
    {{- raise_exception('A system message must come first.') }}
  {%- endif %}
  {%- if loop.last %}
    {%- set lead = (lead or '<｜Assistant｜>') if add_generation_prompt else '' %}
  {%- endif %}
  {%- set is_kept = loop.index0 >= at.last_user or drop_thinking is false %}
  {%- set at.is_thinking = lead and thinking and is_kept and next.role != 'user' %}
  {%- if lead %}{{ lead ~ ('<think>' if at.is_thinking else '</think>') }}{% endif %}
{%- endfor %}"""


def deepseek_template(folder: Path) -> str:
    """The template's source. The model's own code is searched for a string, and never run."""
    path = folder / DEEPSEEK_ENCODING
    found = _PUBLISHED.search(path.read_text("utf-8", "replace")) if path.is_file() else None
    text = found[1] if found and _SCHEMAS in found[1] else _INSTRUCTIONS
    for placeholder, marker in _PLACEHOLDERS.items():
        text = text.replace(placeholder, marker)
    around = (json.dumps(part, ensure_ascii=False) for part in text.split(_SCHEMAS, 1))
    return f"{{%- set before_schemas, after_schemas = {', '.join(around)} %}}{_CONVERSATION}"
