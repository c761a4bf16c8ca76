"""What the decoder and its attention layers, of any kind, know of each other."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from torch import Tensor

from baton.models.cache import PartKind
from engine.kernels.batch import Batch

# A model's views of the pools: [block or slot, head, layer of this kind, K|V, token, width].
Cache: TypeAlias = dict[PartKind, Tensor]


@dataclass
class Step:
    """What the layers of one forward pass share."""

    batch: Batch
    cos_sin: Tensor
    cache: Cache
    chosen: Tensor | None = None  # the tokens that the latest indexer chose


class Attention(Protocol):
    """`x` is the normed input. Each tensor-parallel rank has some of the heads."""

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        """Returns the residual stream with the layer's output added, all-reduced."""

    def write_kv(self, x: Tensor, step: Step) -> object:
        """Updates the cache as `forward` does, and may skip the rest."""
