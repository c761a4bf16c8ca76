"""The kernels of the gated delta rule."""

from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from baton.models.delta import DeltaConfig
from engine.kernels.batch import Batch
from engine.kernels.interface.base import Norm, RowKernels

L2_EPSILON = 1e-6  # of the norm that gives queries and keys unit length


class DeltaRule(NamedTuple):
    """A layer's small weights, all float32. `config` counts only this rank's heads."""

    config: DeltaConfig
    dtype: torch.dtype  # the model's, in which the ring keeps inputs
    conv: Tensor  # [conv_width, channels of q, k and v]; the last row is for the newest token
    decay_rates: Tensor  # exp(A_log), for each value head
    decay_bias: Tensor  # dt_bias
    norm: Norm  # of one value head's output


class DeltaState(NamedTuple):
    """Views of one layer's states. `baton.models.delta` describes the layout."""

    matrices: Tensor  # float32 [slot, key head, value head of its group, key_dim, value_dim]
    ring: Tensor  # [slot, key head, ring_tokens, ring_width]
    position: Tensor  # int32 [slot, key head]

    @classmethod
    def of(cls, floats: Tensor, rule: DeltaRule) -> Self:
        """`floats` is [slot, key head, state_floats]."""
        config, start = rule.config, rule.config.matrix_floats
        end = start + config.ring_floats(rule.dtype.itemsize)
        return cls(
            floats[..., :start].unflatten(2, (config.group, config.key_dim, config.value_dim)),
            floats[..., start:end].view(rule.dtype).unflatten(2, (config.ring_tokens, -1)),
            floats.view(torch.int32)[..., end],
        )


class DeltaKernels(RowKernels, Protocol):
    def gated_delta(
        self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, state: DeltaState, batch: Batch
    ) -> Tensor:
        """Runs each sequence's span, updates its slot, and returns norm(output) * silu(z).

        A row of `qkvz` has all heads' q, then their k, v and z. A row of `gates` has each value
        head's b, then each one's a. The result is [tokens, value_heads x value_dim].
        """
