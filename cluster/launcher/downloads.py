"""Brings each model's files to the nodes that may run it, on all of them at once."""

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
    _share = 0.0

    def fetch(self, model: ModelSpec, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        fetch_model(model, self._advance)

    def share(self) -> float:
        return self._share

    def _advance(self, done: int, total: int) -> None:
        self._share = done / max(total, 1)


def fetch_on_nodes(groups: list[GroupSpec], nodes: list[Node]) -> None:
    for model in {group.model.name: group.model for group in groups}.values():
        own = [group for group in groups if group.model.name == model.name]
        holders = [n for g in own for n in named(nodes, g.nodes) if n.gpus or not g.gpus]
        _fetch(model, list(dict.fromkeys(holders)))


def _fetch(model: ModelSpec, nodes: list[Node]) -> None:
    kind: Any = ray.remote(_Fetcher)
    variables = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
    places = [NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes]
    options = {"num_cpus": 0, "max_concurrency": 2}
    actors = [kind.options(scheduling_strategy=place, **options).remote() for place in places]
    calls = {a.fetch.remote(model, variables): (a, n) for a, n in zip(actors, nodes, strict=True)}
    stage = f"Fetching {model.name} on {', '.join(node.address for node in nodes)}"
    with display.progress(stage) as show:
        while calls:
            slowest = min(_get(actor.share.remote(), node) for actor, node in calls.values())
            show(Report(stage=stage, progress=slowest))
            for call in ray.wait(list(calls), timeout=_POLL_SECONDS)[0]:
                _get(call, calls.pop(call)[1])


def _get(call: Any, node: Node) -> Any:
    try:
        return ray.get(call)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else "its process or node was lost."
        raise SetupError(f"On {node.address}: {cause}") from None
