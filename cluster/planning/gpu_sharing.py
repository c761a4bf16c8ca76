"""Divides this machine's GPUs between the groups that run on them."""

import math
from collections.abc import Callable

from baton.errors import SetupError
from cluster.config import Config, Model
from cluster.config.group import Group
from cluster.output.terminal import plural

_RAY_UNITS = 10_000  # Ray counts a GPU in this many parts


def drop_default_prefill(
    config: Config, optional: list[Model], gpus: int, say: Callable[[str], None]
) -> None:
    """If ranks outnumber GPUs, drops the prefill worker of each model in `optional`."""
    ranks = sum(group.ranks for model in config.models for group in model.groups if group.local_gpu)
    if ranks <= gpus:
        return
    for model in optional:
        if any(group.local_gpu for group in model.groups):
            model.groups = [group for group in model.groups if group.role != "prefill"]
            say(
                f"{model.title} runs without a prefill worker: with {plural(gpus, 'GPU')} it would "
                "have to share one, which holds the weights twice and gains nothing."
            )


def gpu_shares(groups: list[Group], gpus: int) -> list[float]:
    """Returns, for each group, the fraction of a GPU that each of its ranks requests from Ray.

    Ray puts a fraction on the fullest GPU that has room. So while all fractions are equal, they
    leave the same GPUs whole in whatever order the replicas start or restart.
    """
    whole = sum(group.ranks for group in groups if group.layout.ranks > 1)
    sharers = sum(group.ranks for group in groups) - whole
    if whole + bool(sharers) > gpus:
        others = ", and the other workers one more" if sharers else ""
        raise SetupError(
            f"Too few GPUs: replicas of several ranks need {plural(whole, 'GPU')}, since NCCL "
            f"refuses two ranks on one{others}; this machine has {gpus}. Try fewer replicas or "
            "ranks (tp, dp, ep), or --device cpu."
        )
    left, shares = gpus - whole, [1.0] * len(groups)
    ranks_per_gpu = math.ceil(sharers / left) if sharers else 1
    # GPUs that sharing would leave idle go to decode workers first, since sharing hurts ITL most.
    for index, group in sorted(enumerate(groups), key=lambda entry: not entry[1].can_decode):
        if group.layout.ranks > 1:
            continue
        if sharers - group.ranks <= (left - group.ranks) * ranks_per_gpu:
            sharers, left = sharers - group.ranks, left - group.ranks
        else:
            shares[index] = _RAY_UNITS // ranks_per_gpu / _RAY_UNITS
    return shares
