"""A cluster's acceptance against that computed offline: `python -m bench.drafts.acceptance DRAFT`.

DRAFT is a folder from `bench.drafts.train_eagle`. A wrong state, position or cached slot in a draft
changes no text and only lowers acceptance, so the counts are compared reply by reply. Both sides
compute in float32. Exits with status 1 if any count differs.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

from bench.common.launched import launched
from bench.common.load import GREEDY
from bench.drafts.eagle import Eagle, target_states
from bench.drafts.prompts import KINDS, chat, prompts
from bench.drafts.train_eagle import TARGET
from cluster.client import Client, fetch_status

_GUESSES = 3


class _Count(NamedTuple):
    drafted: int
    accepted: int


class _Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    cached: int
    drafts: _Count


def _counted(url: str) -> _Count:
    workers = fetch_status(url)["workers"]
    return _Count(*(sum(w[key] for w in workers) for key in ("drafted_tokens", "accepted_drafts")))


def _ask(url: str, body: dict[str, Any], prefill: str) -> _Reply:
    before = _counted(url)
    reply = Client(url, timeout=600).call("/v1/chat/completions", body, x_baton_prefill=prefill)
    after = _counted(url)
    return _Reply(
        reply["prompt_token_ids"],
        reply["choices"][0]["token_ids"],
        reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        _Count(after.drafted - before.drafted, after.accepted - before.accepted),
    )


def _serve(draft: Path, texts: list[str], max_tokens: int) -> dict[str, list[_Reply]]:
    """Each run's replies. Salts keep a request from the blocks of any but its own cold run."""
    model = {
        "source": TARGET,
        "dtype": "float32",
        "draft": {"source": str(draft.resolve()), "fixed_tokens": _GUESSES},
        "groups": [{"role": role, "kv_memory": "256MiB"} for role in ("prefill", "decode")],
    }
    fields = GREEDY | {"model": TARGET, "max_tokens": max_tokens, "return_token_ids": True}
    with launched([], model=model, speculate=True) as (_, url):
        (remote,) = (w["id"] for w in fetch_status(url)["workers"] if w["role"] == "prefill")

        def run(prefill: str) -> list[_Reply]:
            return [
                _ask(url, fields | {"messages": chat(text), "cache_salt": prefill + text}, prefill)
                for text in texts
            ]

        runs = {"Cold": run("local"), "Cached": run("local"), "Prefill worker": run(remote)}
        if not any(worker["kv_bytes_received"] for worker in fetch_status(url)["workers"]):
            sys.exit("No KV came from the prefill worker.")
    if not all(reply.cached for reply in runs["Cached"]):
        sys.exit("A repeated prompt was not found in the cache.")
    return runs


@torch.no_grad()
def _replay(target: Any, eagle: Eagle, reply: _Reply) -> _Count:
    """What the steps of a reply draft and accept. Its first token comes from the prompt's step."""
    tokens = reply.prompt + reply.tokens
    hidden = target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    best = torch.cat(eagle(target_states(hidden), hidden[0], _GUESSES)).argmax(-1)
    guesses = (best + eagle.d2t[best]).T.tolist()  # by the position of the last state read
    known, drafted, accepted = len(reply.prompt) + 1, 0, 0
    while known < len(tokens):
        guessed = guesses[known - 2][: len(tokens) - known - 1]
        wrong = (at for at, token in enumerate(guessed) if token != tokens[known + at])
        right = next(wrong, len(guessed))
        known, drafted, accepted = known + right + 1, drafted + len(guessed), accepted + right
    return _Count(drafted, accepted)


def _cells(counts: list[_Count], max_tokens: int) -> list[str]:
    drafted, accepted = (sum(column) for column in zip(*counts, strict=True))
    decoded = len(counts) * (max_tokens - 1)
    return [str(drafted), str(accepted), f"{decoded / (decoded - accepted):.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--prompts", type=int, default=8, help="of code, and as many of prose")
    parser.add_argument("--tokens", type=int, default=96, help="in each reply")
    options = parser.parse_args()
    if options.prompts < 1 or options.tokens < 3:
        parser.error("Nothing is drafted without a prompt and a reply of three tokens.")
    eagle = Eagle.load(options.draft)
    texts = [t for kind in KINDS for t in prompts(kind, "test", held_out=True)[: options.prompts]]
    runs = _serve(options.draft, texts, options.tokens)
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype="float32")
    table, differences = Table("Run", "", "Drafted", "Accepted", "Tokens per step", box=None), []
    for name, replies in runs.items():
        served = [reply.drafts for reply in replies]
        offline = [_replay(target, eagle, reply) for reply in replies]
        table.add_row(name, "cluster", *_cells(served, options.tokens))
        table.add_row("", "offline", *_cells(offline, options.tokens))
        differences += [
            f"{name}, {text!r}: {ours} in the cluster, and {theirs} offline."
            for text, ours, theirs in zip(texts, served, offline, strict=True)
            if ours != theirs
        ]
    Console().print(table)
    if differences:
        sys.exit("\n".join(differences))
    print(f"The counts are equal for each of the {len(texts)} replies, in every run.")


if __name__ == "__main__":
    main()
