"""The shape of Gated DeltaNet layers, which keep a recurrent state in place of KV.

For each key head, a layer's state holds, in this order:

- The matrices S, float32 [value head, key_dim, value_dim].
- A ring of the latest tokens' inputs, before the convolution and in the model's dtype. Position p
  is in row `p % ring_tokens`, as q, k, each value head's v, each one's b, and each one's a.
- The position that S is at, as an int32: S has taken in the tokens before it.

S stays behind the tokens that may yet be rejected. The next step replays those from the ring.
"""

from msgspec import Struct

from baton.blocks import UNSETTLED_TOKENS, DType, element_bytes


class DeltaConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def group(self) -> int:
        """How many consecutive value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> tuple[int, int, int]:
        """The widths of all heads' q, k and v, which the convolution takes in that order."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def matrix_floats(self) -> int:
        return self.group * self.key_dim * self.value_dim

    @property
    def ring_tokens(self) -> int:
        return self.conv_width - 1 + UNSETTLED_TOKENS

    @property
    def ring_width(self) -> int:
        """Rows are padded, so that GPUs can read them with aligned vector loads."""
        width = 2 * self.key_dim + self.group * (self.value_dim + 2)
        return width + -width % 16

    def ring_floats(self, input_bytes: int) -> int:
        return self.ring_tokens * self.ring_width * input_bytes // 4

    def state_floats(self, dtype: DType) -> int:
        """The size of what one layer keeps for one key head, in float32s: a multiple of 64."""
        floats = self.matrix_floats + self.ring_floats(element_bytes(dtype)) + 1
        return floats + -floats % 64
