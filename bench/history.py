"""Counts the history that sessions compute again: `python -m bench.history [--busy N]`.

Six sessions at a time run on two prefill and three decode workers, whose pools hold them all.
A turn's history is the full blocks that it shares with the previous prompt and reply. The count is
from the workers' own steps, since `cached_tokens` hides what a prefill worker recomputes.
Exits with 1 if any turn computed some of its history.
"""

import argparse
import asyncio
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from baton.blocks import BLOCK_TOKENS
from bench.common.agents import Agents, filler_script, run_scripts, shared_tokens
from bench.common.load import Sample, Target, succeeded
from bench.common.traced import Traced, traced
from bench.common.tracing import Event, Step, Transfer
from cluster.client import Client, fetch_status
from cluster.config import DEFAULT_MODEL
from router.dispatch.token_log import request_of

# Some results are long enough for a prefill worker, and some are not.
_AGENTS = Agents(6, 5, system_tokens=100, result_tokens=120, output_tokens=20, pause=0.3)
_RATE = 30  # requests a second, so the sessions start within about a second
_GROUP = {"threads": 1, "kv_memory": "1GiB"}  # 46,000 tokens, and a round has 5,000
_GROUPS = [_GROUP | {"role": "prefill", "replicas": 2}, _GROUP | {"role": "decode", "replicas": 3}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=4, help="odd ones name their sessions")
    parser.add_argument("--busy", type=int, default=0, help="processes that compete for the cores")
    options = parser.parse_args()
    with ExitStack() as stack:
        cluster = stack.enter_context(traced({"source": DEFAULT_MODEL, "groups": _GROUPS}))
        for _ in range(options.busy):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
        counts = [count for index in range(options.rounds) for count in _round(cluster, index)]
    print(
        f"{sum(map(bool, counts))} of {len(counts)} turns with a history computed some of it "
        f"again, {sum(counts)} tokens in all."
    )
    sys.exit(any(counts))


def _round(cluster: Traced, index: int) -> Iterator[int]:
    """Yields the recomputed tokens of each turn that has a history."""
    seed = f"history/{index}"
    sessions = enumerate(_AGENTS.draw(seed, _RATE))
    scripts = [filler_script(s, n, _AGENTS.system_tokens, seed) for n, s in sessions]
    for number, script in enumerate(scripts if index % 2 else ()):
        for _, _, fields in script.turns:
            fields["prompt_cache_key"] = f"{seed}/{number}"
    target = Target(cluster.url, "chat", fields={"return_token_ids": True})
    samples = succeeded(asyncio.run(run_scripts(target, scripts)))
    events, placements = cluster.events(), Client(cluster.url).call("/admin/placements")
    for first in range(0, len(samples), _AGENTS.turns):
        for previous, sample in pairwise(samples[first : first + _AGENTS.turns]):
            history = history_tokens(previous, sample)
            if computed := recomputed(sample.request, history, events):
                print(f"Round {index}: of {history} tokens of history, computed {dict(computed)}")
                print(f"  The previous turn ran on {previous.worker}.")
                _explain(sample.request, placements["placements"], events)
            yield computed.total()
    for worker in fetch_status(cluster.url)["workers"]:
        rates = (f"{name} {1000 * worker['rates'][name]:.2f}" for name in ("token", "trip", "link"))
        print(f"Round {index}, {worker['id']}, in ms: {', '.join(rates)}", file=sys.stderr)


def history_tokens(previous: Sample, sample: Sample) -> int:
    """A reply's last token has no KV, and a reply may tokenize differently when it is sent back."""
    held = previous.prompt_ids + previous.output_ids[:-1]
    return shared_tokens(held, sample.prompt_ids[:-1]) // BLOCK_TOKENS * BLOCK_TOKENS


def recomputed(request: str, history: int, events: list[Event]) -> Counter[str]:
    """How many of the request's first `history` tokens each worker has computed."""
    counts = Counter[str]()
    for step in (event for event in events if isinstance(event, Step)):
        for chunk in step.chunks:
            if chunk.request == request and chunk.start < history:
                counts[step.worker] += min(chunk.end, history) - chunk.start
    return counts


def _explain(request: str, placements: list[dict[str, Any]], events: list[Event]) -> None:
    for decision in (each for each in placements if each["request"] == request):
        print(f"  Placed {decision['prompt_tokens']} tokens, with home {decision['home']}:")
        for plan in decision["candidates"]:
            print(
                f"    cost {plan['cost']:.2f}: decode on {plan['decode']}, prefill on "
                f"{plan['prefill']}, {plan['found_tokens']} found at {plan['fetch_from'] or 'hand'}"
            )
    for event in events:
        if isinstance(event, Transfer) and request_of(event.notice.request) == request:
            notice, outcome = event.notice, event.notice.failure or "no failure"
            print(f"  {event.worker} read {notice.blocks} blocks from {notice.holder}: {outcome}")


if __name__ == "__main__":
    main()
