"""What the runner needs from a draft model, of any kind."""

from abc import ABC, abstractmethod

from torch import Tensor
from torch.nn.functional import pad

from engine.kernels.batch import Batch
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.layers.base import Cache

# The logit of a token that the draft lacks. It is finite, so that there is still something to
# sample where a grammar allows only such tokens.
ABSENT_LOGIT = -1e4


class DraftModel(ABC):
    """`run_target` and `forward` compute only through the kernels, so both can be compiled."""

    state_width: int  # of the target's state that the draft reads for each token; may be 0

    def __init__(self, builder: LayerBuilder, target: Decoder) -> None:
        """`builder` has the draft's shape and weights."""
        self.arch, self.kernels, self.shards = builder.arch, builder.kernels, builder.groups.shards
        self.target = target
        self.has_experts = bool(self.arch.experts and self.arch.experts.layers)

    @abstractmethod
    def run_target(self, batch: Batch, cache: Cache, *, kv_only: bool = False) -> Tensor:
        """The target's `forward`. In each row, its output is followed by the token's state.

        `kv_only` has no effect if the state needs the last layer's output.
        """

    @abstractmethod
    def forward(
        self, batch: Batch, cache: Cache, states: Tensor, *, kv_only: bool = False
    ) -> Tensor:
        """Returns the rows that `logits` takes, which are also the states for the next guess.

        `cache` is the draft's own. Row i of `states` is the state before the batch's token i, and
        is not overwritten. There must be a finite row for position 0 and for each padding token.
        With `kv_only`, the last layer stops once it has written its KV, and the result is useless.
        """

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor:
        """Returns float32 [rows, the target's vocabulary], in the target's token ids."""

    def _fit_vocabulary(self, logits: Tensor) -> Tensor:
        """Two models with one tokenizer may pad its vocabulary to different sizes."""
        missing = self.target.arch.vocab_size - logits.shape[1]
        return pad(logits, (0, missing), value=ABSENT_LOGIT) if missing else logits
