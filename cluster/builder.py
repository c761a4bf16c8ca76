"""The application builder that a Ray Serve config names, for KubeRay and `serve deploy`."""

from typing import Any

from ray.serve import Application

from cluster.config import parse_config
from cluster.launcher.attach import live_nodes
from cluster.launcher.settings import build_launch, router_environment
from cluster.planning.planner import plan_for_nodes
from cluster.planning.router_plan import router_names
from cluster.serve.application import build_application
from cluster.serve.versions import initial_counts
from router.store.migrate import open_database


def build(arguments: dict[str, Any]) -> Application:
    """`arguments` is a cluster file. Workers fetch their own weights, and may join later."""
    config = parse_config(arguments)
    nodes = live_nodes()
    groups = plan_for_nodes(config, nodes, may_grow=True)
    names = router_names(config, groups, nodes, may_grow=True)
    # Serve's config decides where HTTP listens, so keys are required as on a public address.
    launch = build_launch(config, groups, "0.0.0.0").with_routers(names, config.routers)
    launch.host, launch.environment = config.listen.host, router_environment(config, {})
    # No first key is created, because only a log could show it. Requests fail until there is one.
    open_database(launch.settings.database).close()
    scales = any(group.bounds for group in launch.groups)
    return build_application(launch, initial_counts(launch), scales=scales)
