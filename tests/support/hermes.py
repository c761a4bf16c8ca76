"""A tiny model with tokens and a template in the style of Qwen3."""

from tokenizers import Tokenizer

from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.support.models import write_tiny_model

MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
TEMPLATE = r"""
{%- if tools %}{{ '<|start|>system\n' ~ (tools | tojson) ~ '\nUse <tool_call>.<|end|>' }}{% endif %}
{%- for m in messages %}
  {{- '<|start|>' ~ m.role ~ '\n' }}
  {%- if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
  {{- '<tool_response>' * (m.role == 'tool') ~ m.content }}
  {%- for call in m.tool_calls or [] %}
    {%- if m.content or not loop.first %}{{ '\n' }}{% endif %}
    {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
    {{- (call.function.arguments | tojson) ~ '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|end|>' }}
{%- endfor %}
{{- '<|start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"""


def write_hermes(folder):
    write_tiny_model(folder, vocab_size=270)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKUP)  # not special, as in Qwen
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return resolve_model(Model(source=str(folder), name="hermes"))
