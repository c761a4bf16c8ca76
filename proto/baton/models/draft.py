"""A draft model's shape, and how it is tied to its target."""

from typing import Literal

from msgspec import Struct

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.layout import Layout

DraftKind = Literal["eagle3", "mtp", "model"]


class DraftArchitecture(Struct, frozen=True, kw_only=True):
    kind: DraftKind
    shape: Architecture  # of its own layers; `vocab_size` is that of its embedding
    head_size: int  # the tokens that it can guess; EAGLE-3's `d2t` maps them to the target's
    # It reads the target's residual stream as that enters these layers. The target's number of
    # layers stands for the last one's output. A whole model reads none.
    state_layers: tuple[int, ...] = ()
    # EAGLE-3's variants, as its configs name them.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def splits_heads(self, layout: Layout) -> bool:
        """Whether its heads divide as the target's do. If not, every rank computes all of them."""
        try:
            Layout(tp=layout.tp, dcp=layout.dcp).check(self.shape)
        except SetupError:
            return False
        return True

    def heads(self, layout: Layout, rank: int, count: int) -> range:
        """As `Layout.heads`, for the draft's query or KV heads."""
        return layout.heads(rank, count) if self.splits_heads(layout) else range(count)
