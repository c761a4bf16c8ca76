"""The Ray Serve deployment that gives routers' reports to the scaling policy, and obeys it."""

import asyncio
import logging
import time

from ray import serve

from cluster.planning.rolling_update import Part
from cluster.serve import controller
from cluster.serve.directory import RayDirectory
from cluster.serve.scaling import ScalingPolicy

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.25  # shorter than the routers', so that no report is overwritten


@serve.deployment
class Scaler:
    """It keeps nothing that its successor would miss: Serve has the counts."""

    async def __init__(self, parts: list[Part], directory: RayDirectory) -> None:  # type: ignore[misc]
        self._directory = directory
        deployments = (await asyncio.to_thread(controller.state)).deployments
        self._counts = {part.name: deployments[part.name].target for part in parts}
        self._models: list[tuple[ScalingPolicy, dict[str, str]]] = []
        for model in {part.spec.model.name for part in parts if part.spec.bounds}:
            own = [part for part in parts if part.spec.model.name == model]
            counts = {part.spec.name: self._counts[part.name] for part in own}
            policy = ScalingPolicy([part.spec for part in own], counts, time.monotonic())
            self._models.append((policy, {part.spec.name: part.name for part in own}))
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
                if (had := self._counts[name := deployments[group]]) != count:
                    logger.info("Scaling %s from %d to %d replicas.", name, had, count)
                    controller.resize(name, count)
                    self._counts[name] = count
