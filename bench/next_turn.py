"""The router's cost for the next turn of a long conversation: `python -m bench.next_turn MODEL`.

It uses MODEL's tokenizer and chat format with one tiny random layer, so that prefill is quick.
The conversation's text comes from Python's standard library.
"""

import json
import shutil
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from bench.common.launched import launched
from cluster.client import Client
from cluster.config import Model
from cluster.planning.models import resolve_model

_TOKENS, _TURNS, _MESSAGE_CHARACTERS = 100_000, 10, 1500
_SHAPE = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2 * _TOKENS,
}


def _write_model(source: str, folder: Path) -> None:
    spec = resolve_model(Model(source=source), with_weights=False)
    for path in Path(spec.folder).iterdir():
        if path.is_file() and "safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    own = {"vocab_size": spec.architecture.vocab_size, "eos_token_id": spec.stop_tokens}
    (folder / "config.json").write_text(json.dumps(_SHAPE | own))


def _turns() -> Iterator[list[dict[str, str]]]:
    size = _MESSAGE_CHARACTERS
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text(errors="replace")
        for at in range(0, len(text) - 2 * size, 2 * size):
            said, asked = text[at : at + size], text[at + size : at + 2 * size]
            yield [{"role": "assistant", "content": said}, {"role": "user", "content": asked}]


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


class _Conversation:
    def __init__(self, url: str, router: int) -> None:
        self._call, self._router, self._turns = Client(url, timeout=600).call, router, _turns()
        self._messages = [{"role": "user", "content": "Let us read some code."}]
        while self._call("/tokenize", {"messages": self._messages})["count"] < _TOKENS:
            self._messages += next(self._turns)
        self.usage = self._turn()

    def router_seconds(self) -> float:
        before = _cpu_seconds(self._router)
        self.usage = self._turn()
        return _cpu_seconds(self._router) - before

    def longest_wait(self) -> float:
        """The worst latency of small requests during a turn, which shows event loop stalls."""
        turn, waits = threading.Thread(target=self._turn), []
        turn.start()
        while turn.is_alive():
            began = time.perf_counter()
            self._call("/v1/models")
            waits.append(time.perf_counter() - began)
        return max(waits)

    def _turn(self) -> Any:
        self._messages += next(self._turns)
        body = {"messages": self._messages, "max_tokens": 1}
        return self._call("/v1/chat/completions", body)["usage"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _write_model(sys.argv[1], Path(folder))
        with launched([folder, "--random-weights", "--prefill", "0"]) as (launcher, url):
            processes = psutil.Process(launcher).children(recursive=True)
            (router,) = (p.pid for p in processes if ":baton:router" in " ".join(p.cmdline()))
            conversation = _Conversation(url, router)
            figures = {
                "Router CPU for a turn": [conversation.router_seconds() for _ in range(_TURNS)],
                "Longest wait of another request": [
                    conversation.longest_wait() for _ in range(_TURNS)
                ],
            }
    print(f"Last timed turn: {conversation.usage}")
    for name, seconds in figures.items():
        middle, low, high = (1e3 * pick(seconds) for pick in (median, min, max))
        print(f"{name}, ms: {middle:.1f} ({low:.1f}-{high:.1f})")


if __name__ == "__main__":
    main()
