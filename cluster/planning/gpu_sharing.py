"""Divides this machine's GPUs between the groups that run on them."""

import math
from collections.abc import Callable

from baton.errors import SetupError
from cluster.config import Config, Model
from cluster.config.group import Group

_RAY_UNITS = 10_000  # Ray counts a GPU in this many parts


def drop_default_prefill(
    config: Config, optional: list[Model], gpus: int, say: Callable[[str], None]
) -> None:
    """Unless each rank can have a GPU. `optional` has the models that asked for no such worker."""
    ranks = sum(group.ranks for model in config.models for group in model.groups if group.local_gpu)
    if ranks <= gpus:
        return
    for model in optional:
        if any(group.local_gpu for group in model.groups):
            model.groups = [group for group in model.groups if group.role != "prefill"]
            say(
                f"{model.title} runs without a prefill worker: with {_count(gpus)} it would have "
                "to share one, which holds the weights twice and gains nothing."
            )


def gpu_shares(groups: list[Group], gpus: int) -> list[float]:
    """For each group, how much of a GPU each of its ranks asks Ray for.

    Ray puts a fraction on the fullest GPU that has room. So while all fractions are equal, they
    leave the same GPUs whole in whatever order the replicas start or restart.
    """
    whole = sum(group.ranks for group in groups if group.layout.ranks > 1)
    sharers = sum(group.ranks for group in groups) - whole
    if whole + bool(sharers) > gpus:
        others = ", and the other workers one more" if sharers else ""
        raise SetupError(
            f"Too few GPUs: replicas of several ranks need {_count(whole)}, since NCCL refuses two "
            f"ranks on one{others}; this machine has {gpus}. Try fewer replicas or ranks "
            "(tp, dp, ep), or --device cpu."
        )
    left, shares = gpus - whole, [1.0] * len(groups)
    crowd = math.ceil(sharers / left) if sharers else 1
    # GPUs that sharing would leave idle go to decode workers first, whose streams suffer most.
    for index, group in sorted(enumerate(groups), key=lambda entry: entry[1].role != "decode"):
        if group.layout.ranks > 1:
            continue
        if sharers - group.ranks <= (left - group.ranks) * crowd:
            sharers, left = sharers - group.ranks, left - group.ranks
        else:
            shares[index] = _RAY_UNITS // crowd / _RAY_UNITS
    return shares


def _count(gpus: int) -> str:
    return f"{gpus} GPU{'s' * (gpus != 1)}"
