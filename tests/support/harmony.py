"""A tiny model with Harmony's tokens, and a template that is as particular as gpt-oss's."""

import json

from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.support.models import write_tiny_model, write_tokenizer

TOKENS = ["<|channel|>", "<|constrain|>", "<|message|>", "<|return|>", "<|call|>"]
RETURN, CALL = 261, 262
TEMPLATE = r"""
{{- '<|start|>system<|message|>' ~ strftime_now('%Y') }}
{{- ' effort=' ~ (reasoning_effort or 'medium') ~ '<|end|>' }}
{%- set instructions = messages[0].content if messages[0].role == 'system' else '' %}
{%- if instructions or tools %}
  {{- '<|start|>developer<|message|>' ~ instructions }}
  {%- for tool in tools or [] %}
    {{- '[' + tool.function.name + tool.function.description }}
    {%- for name, schema in (tool.function.parameters.properties or {}).items() %}
      {{- ' ' + name + ('=' + schema.default if schema.enum else '') }}
    {%- endfor %}
    {{- ']' }}
  {%- endfor %}
  {{- '<|end|>' }}
{%- endif %}
{%- for m in messages if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

NEXT = "<|end|><|start|>assistant"


def write_harmony_tokenizer(folder):
    """The model in `folder` needs a vocabulary of 263 tokens or more."""
    write_tokenizer(folder, TEMPLATE, TOKENS)
    config = {"chat_template": TEMPLATE, "eos_token": "<|return|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for name in ("config.json", "generation_config.json"):
        given = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(given | {"eos_token_id": [RETURN, CALL]}))


def write_harmony(folder):
    write_harmony_tokenizer(write_tiny_model(folder, vocab_size=288))
    return resolve_model(Model(source=str(folder), name="harmony"))


def harmony_says(text="", call=None, reasoning=None):
    """A reply without its stop token. `call` is a name and its arguments as JSON."""
    messages = [] if reasoning is None else [f"<|channel|>analysis<|message|>{reasoning}"]
    if text or not call:
        messages.append(f"<|channel|>{'commentary' if call else 'final'}<|message|>{text}")
    if call:
        header = f"<|channel|>commentary to=functions.{call[0]} <|constrain|>json"
        messages.append(f"{header}<|message|>{call[1]}")
    return NEXT.join(messages)
