"""A router without its transport: the models, the fleet, and whether they are ready."""

import time
from typing import Any

from msgspec.structs import asdict

from baton.directory import Directory
from baton.specs import GroupSpec
from router.errors import Problem, RequestError
from router.fleet import Fleet
from router.model import Model
from router.offload import Offload
from router.placement.view import WorkerView

# Workers start together, and the first requests should not be placed before the last is there.
_STRAGGLER_SECONDS = 10


class Service:
    def __init__(self, groups: list[GroupSpec], directory: Directory) -> None:
        self.fleet = Fleet(directory)
        self.offload = Offload()
        self.started = int(time.time())
        specs = {group.model.name: group.model for group in groups}
        self.models = [Model(spec, self.fleet, self.offload) for spec in specs.values()]
        self._by_name = {n: m for m in self.models for n in (m.spec.name, *m.spec.aliases)}
        self._expected_workers = sum(group.workers for group in groups)
        self._wait_until: float | None = None

    async def watch(self) -> None:
        await self.fleet.watch(self._expected_workers)

    def model(self, name: str | None) -> Model:
        """A request need not name the model of a cluster that has only one."""
        if name is None and len(self.models) == 1:
            return self.models[0]
        if name not in self._by_name:
            served = ", ".join(model.spec.name for model in self.models)
            problem = "`model` is missing" if name is None else f"No such `model`: {name[:200]!r}"
            raise RequestError(Problem.NO_MODEL, f"{problem}. This cluster has {served}.", "model")
        return self._by_name[name]

    def is_ready(self) -> bool:
        if not all(model.workers("decode") for model in self.models):
            return False
        if len(self.fleet.workers) >= self._expected_workers:
            self._wait_until = 0
        elif self._wait_until is None:
            self._wait_until = time.monotonic() + _STRAGGLER_SECONDS
        return time.monotonic() >= self._wait_until

    def status(self) -> dict[str, Any]:
        return {
            "ready": self.is_ready(),
            "requests": len(self.fleet.generations),
            "tool_schema_fallbacks": sum(model.tool_schema_fallbacks for model in self.models),
            "workers": [_describe(self.fleet.workers[name]) for name in sorted(self.fleet.workers)],
        }


def _describe(worker: WorkerView) -> dict[str, Any]:
    facts = (
        "role",
        "model",
        "group",
        "pid",
        "shard_pids",
        "kernels",
        "blocks_total",
        "block_bytes",
    )
    tiers = {
        tier: {"blocks_cached": len(worker.held.get(tier, ())), "blocks_total": total}
        for tier, total in worker.info.tier_blocks.items()
    }
    return (
        {"id": worker.id, "state": "ready", "node": worker.info.peer.node}
        | {name: getattr(worker.info, name) for name in facts}
        | asdict(worker.load)
        | {"gpu": asdict(worker.load.gpu) if worker.load.gpu else None}
        | {"rates": asdict(worker.load.rates), "tiers": tiers}
    )
