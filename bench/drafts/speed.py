"""Decode speed with and without a draft model: `python -m bench.drafts.speed --baton URL ...`.

The servers are already running, and serve the same model, such as SmolLM2-1.7B-Instruct drafted by
SmolLM2-135M-Instruct. They take turns, and each round has new prompts. Replies may end early, since
text past the end of a turn is not natural. Exits with status 1 if the draft changed Baton's text.
"""

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from typing import Any, NamedTuple

from baton.errors import SetupError
from bench.common.figures import cell, spread
from bench.common.load import GREEDY, SAMPLED, Sample, Target, seconds_of, send_all, succeeded
from bench.drafts.prompts import KINDS, chat, prompts
from cluster.client import fetch_status

_BATON, _PLAIN, _LLAMA = "Baton", "Baton without drafts", "llama.cpp"
_SAMPLED = SAMPLED | {"temperature": 0.6}


class _Row(NamedTuple):
    kinds: tuple[str, ...]  # of each stream's prompt
    sampling: dict[str, Any]


_ROWS = {
    "code": _Row(("code",), GREEDY),
    "prose": _Row(("prose",), GREEDY),
    "code-sampled": _Row(("code",), _SAMPLED),
    "prose-sampled": _Row(("prose",), _SAMPLED),
    "4-streams": _Row(KINDS * 2, GREEDY),
    "8-streams": _Row(KINDS * 4, GREEDY),
    "16-streams": _Row(KINDS * 8, GREEDY),
}


def _send(target: Target, bodies: list[dict[str, Any]]) -> list[Sample]:
    return succeeded(asyncio.run(send_all(target, bodies, len(bodies))), target.url)


def _decode(target: Target, bodies: list[dict[str, Any]]) -> tuple[float, list[str]]:
    """Returns the tokens a second over all streams, and their texts."""
    if len(bodies) == 1:
        samples = _send(target, bodies)
        rate = 1 / samples[0].mean_itl
    else:  # streams start at different times, so their prefill is left out by caching it
        _send(target, [body | {"max_tokens": 1} for body in bodies])
        samples = _send(target, bodies)
        rate = sum(sample.output_tokens for sample in samples) / seconds_of(samples)
    return rate, [sample.choices[0] for sample in samples]


def _draft_counts(url: str) -> Counter[tuple[str, str]]:
    """Tokens by source, and by `drafted` or `accepted`."""
    counts = Counter[tuple[str, str]]()
    for worker in fetch_status(url)["workers"]:
        for source, count in worker["drafts"].items():
            counts.update({(source, key): count[key] for key in ("drafted", "accepted")})
    return counts


def _rounds(name: str, options: argparse.Namespace) -> Iterator[list[dict[str, Any]]]:
    """Each round's requests. A row has the same ones whichever other rows are chosen."""
    kinds, sampling = _ROWS[name]
    texts = {kind: cycle(prompts(kind, f"{options.seed}/{name}")) for kind in kinds}
    length = options.tokens if len(kinds) == 1 else options.batch_tokens
    for index in range(options.rounds):
        fields = sampling | {"max_tokens": length, "ignore_eos": False, "seed": index}
        yield [fields | {"messages": chat(next(texts[kind]))} for kind in kinds]


def _report_row(name: str, targets: dict[str, Target], options: argparse.Namespace) -> bool:
    """Prints the row's figures, and returns whether Baton's text was the same without drafts."""
    # llama.cpp is set up for one stream, so it would be at a disadvantage with more.
    servers = [server for server in targets if server != _LLAMA or len(_ROWS[name].kinds) == 1]
    rates: dict[str, list[float]] = {server: [] for server in servers}
    before, is_same = _draft_counts(options.baton), True
    for index, bodies in enumerate(_rounds(name, options)):
        texts = {}
        for server in servers[:: -1 if index % 2 else 1]:
            rate, texts[server] = _decode(targets[server], bodies)
            rates[server].append(rate)
            print(f"{name}, round {index + 1}, {server}: {rate:.3g}", file=sys.stderr)
        is_same &= texts[_BATON] == texts[_PLAIN]
    counts = _draft_counts(options.baton) - before
    print(name)
    for server in servers:
        print(f"  {server}, tokens/s: {cell(spread([*rates[server]]))}")
    for server in servers[1:]:
        pairs = zip(rates[_BATON], rates[server], strict=True)
        print(f"  Speed-up over {server}: {cell(spread([a / b for a, b in pairs]))}")
    for source in sorted({source for source, _ in counts}):
        drafted, accepted = counts[source, "drafted"], counts[source, "accepted"]
        print(f"  Accepted from the {source}: {accepted} of {drafted} ({accepted / drafted:.0%})")
    print(f"  Text without drafts: {'identical' if is_same else 'DIFFERENT'}", flush=True)
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--baton", required=True, metavar="URL", help="Baton with the draft")
    parser.add_argument("--plain", required=True, metavar="URL", help="with `--draft-tokens 0`")
    parser.add_argument("--llama", metavar="URL", help="llama-server with the same draft")
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=96, help="in the reply of a lone stream")
    parser.add_argument("--batch-tokens", type=int, default=64, help="in each reply of a batch")
    parser.add_argument("--seed", default="0", help="chooses the prompts")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.tokens, options.batch_tokens) < 2:
        parser.error("A speed needs a round, and replies of two tokens.")
    urls = {_BATON: options.baton, _PLAIN: options.plain, _LLAMA: options.llama}
    targets = {server: Target(url, "chat") for server, url in urls.items() if url}
    try:
        for target in targets.values():
            _send(target, [GREEDY | {"messages": chat("Why is the sky blue?"), "max_tokens": 16}])
        changed = [name for name in options.rows if not _report_row(name, targets, options)]
    except SetupError as error:
        sys.exit(str(error))
    if changed:
        sys.exit(f"Drafts changed Baton's text in: {', '.join(changed)}.")


if __name__ == "__main__":
    main()
