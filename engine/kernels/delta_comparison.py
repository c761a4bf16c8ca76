"""A case for `comparison.error_of`: one Gated DeltaNet layer's steps, over a pool of states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.blocks import blocks_for
from baton.models.delta import DeltaConfig
from engine.kernels.batch import Batch
from engine.kernels.comparison import Side
from engine.kernels.interface.base import Norm
from engine.kernels.interface.delta import DeltaRule, DeltaState


def random_rule(side: Side, config: DeltaConfig) -> DeltaRule:
    """The heads' memories range from a token to hundreds."""
    conv = side.rows(config.conv_width, sum(config.channels)).float() / 2
    rates = torch.linspace(-5, 1, config.value_heads, device=side.device).exp()
    bias, norm = side.vector(config.value_heads, -0.5), Norm(side.vector(config.value_dim), 1e-6)
    return DeltaRule(config, side.dtype, conv, rates, bias, norm)


def state_pool(rule: DeltaRule, slots: int, layers: int) -> Tensor:
    """Returns [slot, key head, layer, state_floats], not initialized."""
    config = rule.config
    floats = config.state_floats(str(rule.dtype).removeprefix("torch."))  # type: ignore[arg-type]
    return rule.conv.new_empty(slots, config.key_heads, layers, floats)


@dataclass(frozen=True)
class GatedDelta:
    config: DeltaConfig  # of one rank
    steps: Sequence[Sequence[int]]  # for each step, every sequence's number of new tokens
    unsettled: int = 1  # of each span's last tokens
    rejected: int = 0  # of those, which the next step replaces. A span's first token never is
    first_element: int = 0  # where in the pool the slots start

    def __call__(self, side: Side) -> Iterator[Tensor]:
        config, rule = self.config, random_rule(side, self.config)
        first = self.first_element // state_pool(rule, 1, 2).numel() + 1
        done = [0] * len(self.steps[0])
        pool = state_pool(rule, first + len(done), 2)
        pool[first:].view(torch.int32).fill_(-1)  # which is NaN in every type
        state = DeltaState.of(pool[:, :, 1], rule)
        for counts in self.steps:
            live = [(i, done[i], done[i] + count) for i, count in enumerate(counts) if count]
            batch = Batch.of(([0] * (end - at), at, [0] * blocks_for(end)) for _, at, end in live)
            for index, (sequence, start, end) in enumerate(live):
                batch.slots[index] = len(pool) - 1 - sequence
                batch.settled[index] = max(end - self.unsettled, 0)
                done[sequence] = max(end - self.rejected, start + 1)
            qkvz = side.rows(batch.num_tokens, sum(config.channels) + config.channels[2])
            gates = side.rows(batch.num_tokens, 2 * config.value_heads)
            out = side.ops.gated_delta(qkvz, gates, rule, state, batch).float()
            # A first token's output is proportional to q·k, which may nearly cancel. This column,
            # half as long as a usual row, keeps such a row's rounding errors from looking large.
            yield pad(out, (0, 1), value=out.shape[1] ** 0.5 / 4)
            used = [len(pool) - 1 - sequence for sequence, *_ in live]
            yield state.position[used]
            yield state.matrices[used].flatten(3)
