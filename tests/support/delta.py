"""Drives one Gated DeltaNet kernel over spans of sequences, with a pool of states."""

from typing import NamedTuple

import torch

from baton.models.delta import DeltaConfig
from engine.kernels.batch import Batch
from engine.kernels.interface.base import Norm
from engine.kernels.interface.delta import DeltaRule, DeltaState


class Piece(NamedTuple):
    """A span. Its slot also picks its inputs, which are others from `guessed` on."""

    slot: int
    start: int
    end: int
    settled: int | None = None
    guessed: int | None = None


def small(**changes):
    sizes = {"key_heads": 2, "value_heads": 4, "key_dim": 16, "value_dim": 32, "conv_width": 4}
    return DeltaConfig(layers=(0, 1), **sizes | changes)


class DeltaRig:
    """Two layers' states in four slots, all but slot 0 filled with NaN. The second layer runs."""

    def __init__(self, kernels, config, dtype="float32"):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            return torch.randn(shape, generator=generator)

        heads, channels = config.value_heads, sum(config.channels)
        self.kernels, self.rule = (
            kernels,
            DeltaRule(
                config,
                getattr(torch, dtype),
                0.5 * draw(config.conv_width, channels),
                torch.linspace(-5, 1, heads).exp(),
                draw(heads),
                Norm(1 + 0.3 * draw(config.value_dim), 1e-6),
            ),
        )
        self.widths = channels + config.channels[2], 2 * heads
        self.inputs = draw(4, 256, sum(self.widths))
        self.pool = torch.zeros(4, config.key_heads, 2, config.state_floats(dtype))
        self.pool[1:].view(torch.int32).fill_(-1)  # NaN in every type
        self.state = DeltaState.of(self.pool[:, :, 1], self.rule)

    def batch(self, pieces):
        batch = Batch.of(([0] * (p.end - p.start), p.start, [0] * 16) for p in pieces)
        for index, piece in enumerate(pieces):
            batch.slots[index] = piece.slot
            if piece.settled is not None:
                batch.settled[index] = piece.settled
        return batch

    def rows(self, pieces):
        rows = []
        for slot, start, end, _, guessed in pieces:
            right = end if guessed is None else guessed
            rows += self.inputs[slot, start:right], -self.inputs[slot, right:end]
        return torch.cat(rows).to(self.kernels.dtype)

    def forward(self, rows, batch):
        qkvz, gates = (part.contiguous() for part in rows.split(self.widths, dim=1))
        return self.kernels.gated_delta(qkvz, gates, self.rule, self.state, batch)

    def step(self, *pieces):
        return self.forward(self.rows(pieces), self.batch(pieces))
