"""`baton fetch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from baton.specs import ModelSpec
from cluster.commands.options import LaunchFile, Waits
from cluster.config import load_config
from cluster.launcher.attach import attached, await_nodes, live_nodes, running_address
from cluster.launcher.remote import run_on_head
from cluster.output import display
from cluster.planning.models import fetch_with_bar, read_model
from cluster.planning.planner import check_tokenizer, plan_for_nodes


def fetch(
    file: Annotated[Path, Argument(help="A cluster file.")],
    on: LaunchFile = None,
    wait: Waits = True,
) -> None:
    """Download a cluster file's models: to each node that needs them, or else to this machine."""
    if on:
        return run_on_head(on, "fetch", file, [] if wait else ["--no-wait"])
    config = load_config(file)
    if not (address := running_address()):
        specs = [read_model(model, with_weights=True) for model in config.models]
        for spec in specs:
            check_tokenizer(spec)
        for spec in specs:
            fetch_with_bar(spec)
            _say_folders(spec, "")
        return None
    with attached(address):
        # This imports Ray, which reads settings on import that `attached` must set first.
        from cluster.launcher.downloads import fetch_on_nodes

        if wait:
            await_nodes()
        nodes = live_nodes()
        groups = plan_for_nodes(config, nodes, may_grow=True)
        fetch_on_nodes(groups, nodes)
    for spec in {group.model.name: group.model for group in groups}.values():
        _say_folders(spec, " on each node that may run it")
    return None


def _say_folders(model: ModelSpec, where: str) -> None:
    display.say(f"{model.name} is in {model.folder}{where}.")
    if model.draft and model.draft.folder != model.folder:
        display.say(f"Its draft is in {model.draft.folder}{where}.")
