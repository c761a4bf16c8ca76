"""What each kind of layer keeps in blocks or in states."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS, UNSETTLED_TOKENS, DType, KVType, blocks_for, element_bytes
from baton.models.architecture import Architecture
from baton.models.draft import DraftArchitecture
from baton.models.layout import Layout

# Full attention's KV and an indexer's keys are in blocks. The other two are in states.
PartKind = Literal["kv", "index", "window", "delta"]


class KVPart(Struct, frozen=True):
    """One kind of layer's share of a block or a state: [head, layer, K|V, token, width]."""

    heads: int
    layers: int
    pages: int  # 2 for K and V; MLA and an indexer have no V
    width: int
    dtype: KVType
    draft: DraftArchitecture | None = None  # if it is a draft's, whose heads may not be divided
    kind: PartKind = "kv"
    tokens: int = BLOCK_TOKENS

    @property
    def block_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, self.pages, self.tokens, self.width)

    @property
    def head_bytes(self) -> int:
        return self.layers * self.pages * self.tokens * self.width * element_bytes(self.dtype)

    @property
    def block_bytes(self) -> int:
        return self.heads * self.head_bytes

    def held(self, layout: Layout, rank: int) -> range:
        if self.draft:
            return self.draft.heads(layout, rank, self.heads)
        return layout.heads(rank, self.heads)


class KVSpec(Struct, frozen=True):
    """The shape of a block or a state: its parts, one after another. The target's are first."""

    parts: tuple[KVPart, ...]

    @property
    def block_bytes(self) -> int:
        return sum(part.block_bytes for part in self.parts)

    def heads(self, layout: Layout, rank: int) -> list[range]:
        """Returns the KV heads that the rank holds of each part."""
        return [part.held(layout, rank) for part in self.parts]

    def shard(self, layout: Layout) -> "KVSpec":
        """Returns the shape of a block in one rank's pool."""
        return self.narrowed(self.heads(layout, 0))

    def narrowed(self, heads: Sequence[range]) -> "KVSpec":
        """Returns the shape of a block that has only these heads of each part."""
        pairs = zip(self.parts, heads, strict=True)
        return KVSpec(tuple(replace(part, heads=len(own)) for part, own in pairs))


def block_parts(
    shape: Architecture, dtype: KVType, draft: DraftArchitecture | None = None
) -> tuple[KVPart, ...]:
    pages, width = (1, shape.latent.rank + shape.head_dim) if shape.latent else (2, shape.head_dim)
    # States are named by blocks, so a model without full attention still has blocks, unused.
    layers = max(len(shape.full_layers), 1)
    parts = [KVPart(shape.kv_heads, layers, pages, _padded(width), dtype, draft)]
    if (indexer := shape.indexer) and indexer.layers:
        width = _padded(indexer.stored_width(dtype))
        parts.append(KVPart(1, len(indexer.layers), 1, width, dtype, draft, "index"))
    return tuple(parts)


def state_parts(shape: Architecture, dtype: DType) -> tuple[KVPart, ...]:
    parts = []
    if window := shape.window:
        ring = blocks_for(window.tokens + UNSETTLED_TOKENS) * BLOCK_TOKENS
        sizes = shape.kv_heads, len(window.layers), 2, _padded(shape.head_dim)
        parts.append(KVPart(*sizes, dtype, kind="window", tokens=ring))
    if delta := shape.delta:
        sizes = delta.key_heads, len(delta.layers), 1, delta.state_floats(dtype)
        parts.append(KVPart(*sizes, "float32", kind="delta", tokens=1))
    return tuple(parts)


def _padded(width: int) -> int:
    """Kernels take a head's dimensions 16 at a time."""
    return width + -width % 16
