"""A worker's life as a replica: load, stay listed in the directory, report health, stop."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from baton.directory import Directory, Listing
from baton.errors import SetupError
from baton.specs import GroupSpec
from engine.plan import Policy

if TYPE_CHECKING:
    from engine.worker import Worker

logger = logging.getLogger(__name__)

_RELIST_SECONDS = 5


def load_worker(
    name: str, group: GroupSpec, policy: Policy, on_progress: Callable[[float], None]
) -> "Worker":
    # Imported here, because the process that deploys the application has no use for torch.
    import torch

    from engine.kernels.cpu.backend import CpuKernels
    from engine.runner import ModelRunner
    from engine.worker import Worker

    torch.set_num_threads(1)  # the kernels have their own, and torch's would spin
    runner = ModelRunner(
        group.model,
        CpuKernels(group.threads),
        kv_blocks=group.kv_blocks,
        step_tokens=policy.step_tokens,
        on_progress=on_progress,
    )
    return Worker(name, group, policy, runner)


class Replica:
    _worker: "Worker | None" = None

    async def start(
        self, group: GroupSpec, policy: Policy, directory: Directory, host: str
    ) -> None:
        # Each incarnation has a new name, so that nothing known of the last one is credited to it.
        self._name = name = f"{group.name}-{secrets.token_hex(4)}"
        self._directory = directory

        def on_progress(fraction: float) -> None:
            directory.publish(Listing(name, fraction))

        try:
            worker = await asyncio.to_thread(load_worker, name, group, policy, on_progress)
            listing = Listing(name, info=await worker.start(host))
        except Exception as error:
            reason = str(error) if isinstance(error, SetupError) else f"{name} failed: {error!r}"
            directory.publish(Listing(name, error=reason))
            raise
        self._worker = worker
        self._lister = asyncio.create_task(self._stay_listed(listing))

    async def check_health(self) -> None:
        if self._worker and not self._worker.healthy:
            raise RuntimeError(f"the engine of {self._name} has stopped")

    async def stop(self) -> None:
        if worker := self._worker:
            self._worker = None
            self._lister.cancel()
            await asyncio.to_thread(self._directory.withdraw, self._name)
            await worker.stop()

    async def _stay_listed(self, listing: Listing) -> None:
        while True:
            try:
                await asyncio.to_thread(self._directory.publish, listing)
            except Exception as error:  # the head may be restarting; links carry on without it
                logger.warning("The directory cannot be reached: %r", error)
            await asyncio.sleep(_RELIST_SECONDS)
