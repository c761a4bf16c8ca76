"""Turns a cluster file into group specs, for this machine or for a cluster's nodes."""

from itertools import compress
from pathlib import Path

from baton.errors import SetupError
from baton.hub.model_dir import has_tokenizer
from baton.specs import GroupSpec, ModelSpec
from cluster.config import Config
from cluster.hardware.machine import free_memory, usable_cores
from cluster.hardware.nodes import Node
from cluster.output import display
from cluster.planning.devices import choose_devices
from cluster.planning.gpu_sharing import drop_default_prefill
from cluster.planning.launch import ClusterPlan, Launch
from cluster.planning.models import fetch_with_bar, read_model
from cluster.planning.node_plan import assign_nodes, check_capacity, size_groups
from cluster.planning.sizing import plan_groups
from router.chat.prompt_encoder import PromptEncoder


def plan_cluster(
    config: Config, default_prefill: list[bool], *, serving: bool, running: Launch | None = None
) -> ClusterPlan:
    """`default_prefill` tells, for each model, whether its prefill worker is only a default.

    A plan that replaces a `running` launch uses the memory that was free before that one started.
    """
    gpus = choose_devices(config, display.say, serving=serving)
    if running and gpus:
        gpus = running.gpus
    optional = list(compress(config.models, default_prefill))
    drop_default_prefill(config, optional, len(gpus), display.say)
    models = [read_model(model, with_weights=serving) for model in config.models]
    for model in models:
        if not (check_tokenizer(model) or serving):
            display.say(f"{model.name} has no tokenizer, which serving it will need.")
    free, before = (running.free_memory, running.groups) if running else (free_memory(), [])
    pool = max((group.default_pool for group in before), default=0)
    groups = plan_groups(config, models, free, usable_cores(), gpus, pool)
    display.show_plan(groups)
    if serving:  # last, so that nothing is refused after hours of downloading
        for model in models:
            fetch_with_bar(model)
    return ClusterPlan(groups, gpus, free)


def plan_for_nodes(config: Config, nodes: list[Node], *, may_grow: bool) -> list[GroupSpec]:
    """This machine needs no weights. `may_grow` means that more nodes can still join."""
    assign_nodes(config, nodes, may_grow=may_grow)
    models = [read_model(model, with_weights=False) for model in config.models]
    for model in models:
        if not check_tokenizer(model):
            raise SetupError(f"{model.folder} is not a model folder: it has no tokenizer.")
    groups = size_groups(config, models, nodes)
    display.show_plan(groups)
    if not may_grow:
        check_capacity(groups, nodes, config.routers)
    return groups


def check_tokenizer(model: ModelSpec) -> bool:
    if found := has_tokenizer(Path(model.folder)):
        # Loading the encoder here reports a broken tokenizer or template before any router starts.
        display.say(f"{model.name} {PromptEncoder(model).describe_tools()}.")
    return found
