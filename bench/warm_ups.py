"""The turn after a tool loop, with and without warm-ups: `python -m bench.warm_ups [MODEL]`.

One cluster serves the model twice, with `warm_up` on and off. The default is SmolLM2-135M with a
chat template that drops past reasoning as Qwen3's does. A MODEL keeps its own template.
"""

import argparse
import random
import time
from statistics import median
from typing import Any

from bench.common.launched import launched
from cluster.client import Client
from cluster.config import DEFAULT_MODEL

_TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- set last = namespace(user=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- if m.reasoning_content and loop.index0 > last.user %}
    {{- '<think>' ~ m.reasoning_content ~ '</think>' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls or [] %}
    {{- '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
    {{- call.function.arguments | tojson ~ '}\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""
_WORDS = "the file has a list of names and each line reads one value from disk into memory"
_ROUNDS, _RESULT_WORDS, _REASONING_WORDS = 3, 150, 30

_Json = dict[str, Any]


def _tool_loop(source: random.Random) -> list[_Json]:
    def text(words: int) -> str:
        return " ".join(source.choices(_WORDS.split(), k=words))

    messages: list[_Json] = [{"role": "user", "content": f"{text(30)}. What does it do?"}]
    for number in range(_ROUNDS):
        function = {"name": "read", "arguments": f'{{"page": {number}}}'}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        reasoning = text(_REASONING_WORDS)
        messages += [
            {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text(_RESULT_WORDS)},
        ]
    return messages


def _next_turn(client: Client, model: str, seed: int, pause: float) -> tuple[float, int, int]:
    """Returns the turn's seconds to its first token, its cached tokens and its prompt tokens."""

    def chat(messages: list[_Json], tokens: int) -> Any:
        body = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
        body |= {"thinking_budget": 4, "ignore_eos": True}
        return client.call("/v1/chat/completions", body)

    messages = _tool_loop(random.Random(seed))
    messages.append(chat(messages, 16)["choices"][0]["message"])
    time.sleep(pause)
    began = time.perf_counter()
    usage = chat([*messages, {"role": "user", "content": "Why is that?"}], 1)["usage"]
    seconds = time.perf_counter() - began
    return seconds, usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--pause", type=float, default=3, help="seconds between the two turns")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()
    model: _Json = {"source": options.model or DEFAULT_MODEL, "max_context": 4096}
    model |= {"random_weights": options.random_weights, "groups": [{"role": "decode"}]}
    model |= {} if options.model else {"chat_template": _TEMPLATE}
    models = [model | {"name": name, "warm_up": name == "on"} for name in ("on", "off")]
    turns: dict[str, list[tuple[float, int, int]]] = {"on": [], "off": []}
    with launched([], model=models[0], cluster={"models": models}) as (_, url):
        client = Client(url, timeout=600)
        for seed in range(options.pairs):
            for name, found in turns.items():
                found.append(_next_turn(client, name, seed, options.pause))
    for name, found in turns.items():
        seconds, cached, tokens = zip(*found, strict=True)
        middle, low, high = (1e3 * pick(seconds) for pick in (median, min, max))
        hits = f"{median(cached):.0f} ({min(cached)}-{max(cached)}) of {median(tokens):.0f}"
        print(f"warm_up {name}: TTFT {middle:.0f} ms ({low:.0f}-{high:.0f}), {hits} tokens cached")


if __name__ == "__main__":
    main()
