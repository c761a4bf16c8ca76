"""The Ray Serve deployments of decode and auto workers."""

from functools import partial

from ray import serve

from baton.directory import Directory
from baton.specs import GroupSpec
from decode.policy import AutoPolicy, DecodePolicy
from engine.executor.actors import start_ranks
from engine.executor.replica import Replica


@serve.deployment
class Decode(Replica):
    async def __init__(self, group: GroupSpec, directory: Directory) -> None:  # type: ignore[misc]
        limits = group.step_tokens, group.max_running, group.max_queued
        policy = DecodePolicy(*limits, group.backlog_pace, group.draft_tokens)
        await self.start(group.name, partial(start_ranks, group, policy), directory)

    async def __del__(self) -> None:
        await self.stop()


@serve.deployment
class Auto(Replica):
    async def __init__(self, group: GroupSpec, directory: Directory) -> None:  # type: ignore[misc]
        limits = group.step_tokens, group.max_running, group.max_queued
        policy = AutoPolicy(*limits, group.backlog_pace, group.draft_tokens)
        await self.start(group.name, partial(start_ranks, group, policy), directory)

    async def __del__(self) -> None:
        await self.stop()
