"""From a cluster file to its groups, on this machine or on a cluster's nodes."""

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
from cluster.planning.launch import Launch, Plan
from cluster.planning.models import resolve_model
from cluster.planning.node_plan import assign_nodes, check_room, size_groups
from cluster.planning.sizing import plan_groups
from router.chat.prompt_encoder import PromptEncoder


def plan_cluster(
    config: Config, unasked: list[bool], *, serving: bool, running: Launch | None = None
) -> Plan:
    """`unasked` says of each model whether its prefill worker is there only by default.

    A plan that replaces a `running` one counts on what was free before that one started.
    """
    gpus = choose_devices(config, display.say, serving=serving)
    if running and gpus:
        gpus = running.gpus
    drop_default_prefill(config, list(compress(config.models, unasked)), len(gpus), display.say)
    models = [resolve_model(model, with_weights=serving) for model in config.models]
    for model in models:
        if not _can_prompt(model):
            display.say(f"{model.name} has no tokenizer, which serving it will need.")
    free, before = (running.free_memory, running.groups) if running else (free_memory(), [])
    kept = max((group.default_pool for group in before), default=0)
    groups = plan_groups(config, models, free, usable_cores(), gpus, kept)
    display.show_plan(groups)
    return Plan(groups, gpus, free)


def plan_for_nodes(config: Config, nodes: list[Node], *, may_grow: bool) -> list[GroupSpec]:
    """This machine needs only the models' small files. If `may_grow`, more nodes can join."""
    assign_nodes(config, nodes, may_grow=may_grow)
    models = [resolve_model(model, with_weights=False) for model in config.models]
    for model in models:
        if not _can_prompt(model):
            raise SetupError(f"{model.folder} is not a model folder: it has no tokenizer.")
    groups = size_groups(config, models, nodes)
    display.show_plan(groups)
    if not may_grow:
        check_room(groups, nodes, config.routers)
    return groups


def _can_prompt(model: ModelSpec) -> bool:
    if found := has_tokenizer(Path(model.folder)):
        # A broken tokenizer or template is found here, and not in a router.
        display.say(f"{model.name} {PromptEncoder(model).describe_tools()}.")
    return found
