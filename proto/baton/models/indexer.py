"""The shape of sparse MLA's indexer, which chooses the tokens that each query attends to."""

from msgspec import Struct

MAX_TOP_K = 8192  # the kernels keep a few times this many candidates in registers or on the stack


class IndexerConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # those that have an indexer; the others reuse the last one's choice
    heads: int
    width: int
    top_k: int
    interleaved: bool

    def stored_width(self, dtype: str) -> int:
        """The elements of the pool's type that a token's key takes."""
        return self.width
