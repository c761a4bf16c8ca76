"""Checks that the routers' nodes can reach the database, and finds where routers have started."""

from contextlib import closing
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.errors import SetupError
from cluster.config import Config
from cluster.hardware.nodes import Node, named
from cluster.hooks.node import HEAD
from cluster.output import display
from router.store.database import Database, Unavailable


def with_database(names: list[str], config: Config, nodes: list[Node]) -> list[str]:
    """Leaves out the names of nodes that lack its password or a route, unless the file has them."""
    task: Any = ray.remote(num_cpus=0)(_try_database)
    calls = {
        node: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote(config.database_location)
        for name in set(names) - {HEAD}
        for node in named(nodes, name)
    }
    for node, call in calls.items():
        try:
            reason = ray.get(call)
        except RayError:
            raise SetupError(f"On {node.address}: its process or node was lost.") from None
        if reason and node.name in names:
            problem = f"{node.address} cannot reach the database, as a router must: {reason}."
            if config.router_nodes:
                raise SetupError(problem)
            display.say(f"{problem} Nodes named {node.name or '(unnamed)'} get no routers.")
            names = [name for name in names if name != node.name]
    return names


def _try_database(location: str) -> str | None:
    try:
        with closing(Database(location)) as database, database.reading():
            return None
    except Unavailable as error:
        return error.reason
