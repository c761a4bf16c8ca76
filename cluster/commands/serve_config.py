"""`baton serve-config`: wraps a cluster file in a Ray Serve config."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import Argument

from baton.errors import SetupError
from cluster.config import load_config
from cluster.planning.launch import APPLICATION
from cluster.planning.router_plan import check_router_nodes


def serve_config(file: Annotated[Path, Argument(help="A cluster file.")]) -> None:
    """Print the Ray Serve config for a cluster file, for KubeRay or `serve deploy`."""
    print(yaml.safe_dump(config_for_serve(file), sort_keys=False, allow_unicode=True), end="")


def config_for_serve(file: Path) -> dict[str, Any]:
    config = load_config(file)
    listen = config.listen
    if listen.host != "0.0.0.0":
        raise SetupError(
            f"{file} should have `listen: {{host: 0.0.0.0}}`, since from a Serve config every node "
            "that runs a replica takes requests."
        )
    check_router_nodes(config, [])
    application = {
        "name": APPLICATION,
        "import_path": "cluster.builder:build",
        "external_scaler_enabled": True,
        "args": yaml.safe_load(file.read_bytes()),  # not resolved, since paths refer to the nodes
    }
    return {
        "http_options": {"host": listen.host, "port": listen.port},
        "applications": [application],
    }
