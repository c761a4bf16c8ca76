"""The Ray Serve deployment that feeds routers' reports to the scaling policy and resizes groups."""

import asyncio
import logging
import time

from ray import serve

from cluster.planning.rolling_update import GroupVersion
from cluster.serve import controller
from cluster.serve.directory import RayDirectory
from cluster.serve.scaling import ScalingPolicy

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.25  # shorter than the routers' reporting period, so no report is missed


@serve.deployment
class Scaler:
    """A replacement loses nothing important, because Serve stores the replica counts."""

    async def __init__(self, versions: list[GroupVersion], directory: RayDirectory) -> None:  # type: ignore[misc]
        self._directory = directory
        deployments = (await asyncio.to_thread(controller.state)).deployments
        self._counts = {version.name: deployments[version.name].target for version in versions}
        self._models: list[tuple[ScalingPolicy, dict[str, str]]] = []
        for model in {version.spec.model.name for version in versions if version.spec.bounds}:
            own = [version for version in versions if version.spec.model.name == model]
            counts = {version.spec.name: self._counts[version.name] for version in own}
            policy = ScalingPolicy([version.spec for version in own], counts, time.monotonic())
            self._models.append((policy, {version.spec.name: version.name for version in own}))
        self._task = asyncio.create_task(self._run())

    async def __del__(self) -> None:
        if task := getattr(self, "_task", None):
            task.cancel()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            try:
                await asyncio.to_thread(self._scale)
            except Exception as error:  # the controller or the head may be restarting
                logger.warning("Scaling has paused: %r", error)

    def _scale(self) -> None:
        pressures = self._directory.take_reports()
        for policy, deployments in self._models:
            for group, count in policy.decide(pressures, time.monotonic()).items():
                if (before := self._counts[name := deployments[group]]) != count:
                    logger.info("Scaling %s from %d to %d replicas.", name, before, count)
                    controller.resize(name, count)
                    self._counts[name] = count
