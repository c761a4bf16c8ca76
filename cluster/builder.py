"""Builds the application from a Serve config, as KubeRay and `serve deploy` ask."""

from typing import Any

from ray.serve import Application

from cluster.config import DEFAULT_GRPC_PORT, parse_config
from cluster.launcher.attach import live_nodes
from cluster.launcher.settings import router_environment, router_settings
from cluster.planning.launch import Launch
from cluster.planning.planner import plan_for_nodes
from cluster.serve.application import build_application
from cluster.serve.versions import first_counts
from router.store.migrate import open_database


def build(arguments: dict[str, Any]) -> Application:
    """`arguments` is a cluster file. Workers fetch their own weights, and may join later."""
    config = parse_config(arguments)
    listen, nodes = config.listen, live_nodes()
    launch = Launch(
        host=listen.host,
        port=listen.port,
        grpc_port=listen.grpc_port or DEFAULT_GRPC_PORT,
        routers=config.routers,
        groups=plan_for_nodes(config, nodes, may_grow=True),
        settings=router_settings(config, "0.0.0.0"),
        environment=router_environment(config, {}),
    )
    # No key is made here, where only a log could show it. Until there is one, nobody gets in.
    open_database(launch.settings.database).close()
    scales = any(group.bounds for group in launch.groups)
    return build_application(launch, first_counts(launch), scales=scales)
