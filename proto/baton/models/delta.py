"""The shape of Gated DeltaNet layers, which keep a recurrent state in place of KV."""

from msgspec import Struct


class DeltaConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def state_floats(self, dtype: str) -> int:
        """The size of what one layer keeps for one key head, in float32s: a multiple of 64."""
        raise NotImplementedError
