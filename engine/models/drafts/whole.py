"""A smaller model with the target's tokenizer. It reads only the tokens."""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.drafts.base import DraftModel
from engine.models.layers.base import Cache
from engine.models.loader.checkpoint import Checkpoint


class WholeModel(DraftModel):
    state_width = 0

    def __init__(self, builder: LayerBuilder, target: Decoder) -> None:
        super().__init__(builder, target)
        self.decoder = Decoder(builder, lambda fraction: None)
        if isinstance(source := builder.weights.source, Checkpoint) and builder.groups.rank == 0:
            source.check_all_used(self.arch)

    def run_target(self, batch: Batch, cache: Cache, *, kv_only: bool = False) -> Tensor:
        return self.target.forward(batch, cache, kv_only=kv_only)

    def forward(
        self, batch: Batch, cache: Cache, states: Tensor, *, kv_only: bool = False
    ) -> Tensor:
        return self.decoder.forward(batch, cache, kv_only=kv_only)

    def logits(self, outputs: Tensor) -> Tensor:
        return self._fit_vocabulary(self.decoder.logits(outputs))
