"""The Ray Serve deployment of decode workers."""

import ray
from ray import serve

from baton.directory import Directory
from baton.specs import GroupSpec
from decode.policy import DecodePolicy
from engine.replica import Replica


@serve.deployment
class Decode(Replica):
    async def __init__(self, group: GroupSpec, directory: Directory) -> None:  # type: ignore[misc]
        policy = DecodePolicy(
            group.step_tokens, group.max_running, group.max_queued, group.backlog_pace
        )
        await self.start(group, policy, directory, ray.util.get_node_ip_address())

    async def __del__(self) -> None:
        await self.stop()
