"""The Ray Serve deployment of prefill workers."""

from functools import partial

from ray import serve

from baton.directory import Directory
from baton.specs import GroupSpec
from engine.executor.actors import start_ranks
from engine.executor.replica import Replica
from prefill.policy import PrefillPolicy


@serve.deployment
class Prefill(Replica):
    async def __init__(self, group: GroupSpec, directory: Directory) -> None:  # type: ignore[misc]
        policy = PrefillPolicy(group.step_tokens, group.max_running, group.max_queued)
        await self.start(group.name, partial(start_ranks, group, policy), directory)

    async def __del__(self) -> None:
        await self.stop()
