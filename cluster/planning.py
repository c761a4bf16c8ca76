"""From a cluster file to its groups, on this machine's memory and GPUs."""

from itertools import compress
from pathlib import Path

from cluster import display
from cluster.config import Config
from cluster.devices import choose_devices
from cluster.launch import Launch, Plan
from cluster.machine import free_memory, usable_cores
from cluster.models import has_tokenizer, resolve_model
from cluster.sharing import drop_default_prefill
from cluster.sizing import plan_groups
from router.chat.prompter import Prompter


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
        if has_tokenizer(Path(model.folder)):
            Prompter(model)  # a broken tokenizer or template is found here, and not in a router
        else:
            display.say(f"{model.name} has no tokenizer, which serving it will need.")
    free, before = (running.free_memory, running.groups) if running else (free_memory(), [])
    groups = plan_groups(config, models, free, usable_cores(), gpus, before)
    display.show_plan(groups)
    return Plan(groups, gpus, free)
