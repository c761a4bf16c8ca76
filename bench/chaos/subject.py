"""The cluster under test: its configuration, its workers and its processes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from baton.errors import SetupError
from bench.chaos.serve import NODE_PID
from cluster.client import fetch_status

DECODE, PREFILL, MAX_RUNNING = 2, 1, 16
_HELD = ("running", "waiting", "blocks_in_use", "leases")
_TIMEOUT_SECONDS = 180

Worker = dict[str, Any]


def model_entry(source: str, kv_memory: str) -> dict[str, Any]:
    sizes = {"kv_memory": kv_memory, "max_running": MAX_RUNNING}
    return {
        "source": source,
        "max_context": 1024,
        # A loose TTFT target and small decode steps send most prompts to the prefill worker.
        "targets": {"ttft": 3600, "deadline": 15},
        "groups": [
            {"role": "prefill", "replicas": PREFILL} | sizes,
            {"role": "decode", "replicas": DECODE, "step_tokens": 64} | sizes,
        ],
    }


@dataclass
class Subject:
    url: str
    launcher: int  # its process id
    folder: Path  # its state directory

    async def workers(self, role: str | None = None) -> list[Worker]:
        status = await asyncio.to_thread(fetch_status, self.url)
        return [worker for worker in status["workers"] if role in (None, worker["role"])]

    async def until(self, condition: Callable[[list[Worker]], object], what: str) -> list[Worker]:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition(workers := await self.workers()):
            if time.monotonic() > deadline:
                held = {w["id"]: {name: w[name] for name in _HELD} for w in workers}
                raise SetupError(f"The cluster has not {what} in {_TIMEOUT_SECONDS} s: {held}")
            await asyncio.sleep(0.1)
        return workers

    async def recovered(self, without: frozenset[str] = frozenset()) -> None:
        def has_all(workers: list[Worker]) -> bool:
            return sum(worker["id"] not in without for worker in workers) == DECODE + PREFILL

        await self.until(has_all, "replaced its lost workers")

    async def idle(self) -> None:
        def holds_nothing(workers: list[Worker]) -> bool:
            return not any(worker[name] for worker in workers for name in _HELD)

        await self.until(holds_nothing, "freed every request, block and lease")

    def processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self.launcher)
        return [launcher, *launcher.children(recursive=True)]

    def second_node(self) -> list[psutil.Process]:
        raylet = psutil.Process(int((self.folder / NODE_PID).read_text()))
        return [raylet, *raylet.children(recursive=True)]

    def logged(self, text: str) -> int:
        return sum(log.read_text(errors="replace").count(text) for log in self.folder.glob("*.log"))
