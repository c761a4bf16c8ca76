"""Workers whose reads of KV are sometimes damaged on the way."""

import random
from pathlib import Path
from typing import Any

from ray import serve

from kvtransfer.transport.agent import Agent

_SHARE = 0.1  # of reads


def flipping(deployment: Any, switch: Path) -> Any:
    """The same deployment, but while the file `switch` exists its reads are damaged."""
    start = deployment.func_or_class.__init__

    async def start_flipping(self: object, *arguments: object) -> None:
        _damage_reads(switch)
        await start(self, *arguments)

    changed = type(deployment.name, (deployment.func_or_class,), {"__init__": start_flipping})
    return serve.deployment(changed)


def _damage_reads(switch: Path) -> None:
    transfer = Agent._transfer

    def transfer_and_flip(agent: Agent, *arguments: Any) -> None:
        transfer(agent, *arguments)  # within one host, the bytes have then landed
        if random.random() < _SHARE and switch.exists():
            data = agent._memory.blocks[random.choice(arguments[-1].local)].reshape(-1)
            data[random.randrange(len(data))] ^= 0x40

    Agent._transfer = transfer_and_flip  # type: ignore[method-assign, assignment]
