"""Downloads each model to all the nodes that may run it, in parallel, with one Ray actor each."""

import os
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.errors import SetupError
from baton.hub.fetch import fetch_model
from baton.specs import GroupSpec, ModelSpec
from cluster.hardware.nodes import Node, named
from cluster.output import display
from cluster.output.display import Report

_POLL_SECONDS = 0.5
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT")


class _Fetcher:
    _progress = 0.0

    def fetch(self, model: ModelSpec, env: dict[str, str]) -> None:
        os.environ.update(env)
        fetch_model(model, self._on_progress)

    def progress(self) -> float:
        return self._progress

    def _on_progress(self, done: int, total: int) -> None:
        self._progress = done / max(total, 1)


def fetch_on_nodes(groups: list[GroupSpec], nodes: list[Node]) -> None:
    for model in {group.model.name: group.model for group in groups}.values():
        own = [group for group in groups if group.model.name == model.name]
        targets = [n for g in own for n in named(nodes, g.nodes) if n.gpus or not g.gpus]
        _fetch(model, list(dict.fromkeys(targets)))


def _fetch(model: ModelSpec, nodes: list[Node]) -> None:
    actor_class: Any = ray.remote(_Fetcher)
    options = {"num_cpus": 0, "max_concurrency": 2}  # a second thread answers `progress`
    env = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
    calls = {}
    for node in nodes:
        on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = actor_class.options(scheduling_strategy=on_node, **options).remote()
        calls[actor.fetch.remote(model, env)] = actor, node
    stage = f"Fetching {model.name} on {', '.join(node.address for node in nodes)}"
    with display.progress(stage) as show:
        while calls:
            slowest = min(_get(actor.progress.remote(), node) for actor, node in calls.values())
            show(Report(stage=stage, progress=slowest))
            for call in ray.wait(list(calls), timeout=_POLL_SECONDS)[0]:
                _get(call, calls.pop(call)[1])


def _get(call: Any, node: Node) -> Any:
    try:
        return ray.get(call)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else "its process or node was lost."
        raise SetupError(f"On {node.address}: {cause}") from None
