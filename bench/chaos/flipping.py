"""Flips a bit in some of a worker's KV transfers, to exercise the checksums."""

import random
from pathlib import Path
from typing import Any

from ray import serve

from kvtransfer.transport.agent import Agent

_SHARE = 0.1  # of reads


def flipping(deployment: Any, switch: Path) -> Any:
    """Wraps a deployment so that its transfers are corrupted while the file `switch` exists."""
    start = deployment.func_or_class.__init__

    async def start_flipping(self: object, *arguments: object) -> None:
        _damage_reads(switch)
        await start(self, *arguments)

    changed = type(deployment.name, (deployment.func_or_class,), {"__init__": start_flipping})
    return serve.deployment(changed)


def _damage_reads(switch: Path) -> None:
    transfer = Agent._transfer

    def transfer_and_flip(agent: Agent, *arguments: Any) -> None:
        transfer(agent, *arguments)  # synchronous within one host, so the bytes have arrived
        if random.random() < _SHARE and switch.exists():
            read = arguments[-1]
            data = read.memory.blocks[random.choice(read.local)].reshape(-1)
            data[random.randrange(len(data))] ^= 0x40

    Agent._transfer = transfer_and_flip  # type: ignore[method-assign, assignment]
