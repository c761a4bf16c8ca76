"""DeepSeek's multi-token prediction: one more layer, stored after the target's last.

It shares the target's embedding and LM head. The checkpoint's copies of those are not read.
"""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder, Layer, run_layers
from engine.models.drafts.base import DraftModel
from engine.models.loader.weights import WHOLE


class Mtp(DraftModel):
    def __init__(self, builder: LayerBuilder, target: Decoder) -> None:
        super().__init__(builder, target)
        own = builder.scope(f"{target.arch.prefix}.layers.{target.arch.layers}")
        self.state_width = hidden = self.arch.hidden_size
        self.embedding_norm, self.state_norm = own.norm("enorm", hidden), own.norm("hnorm", hidden)
        self.eh_proj = own.pack(own.weights.matrix("eh_proj", hidden, 2 * hidden, WHOLE))
        self.layers = [Layer(own, 0)]
        self.norm = own.norm("shared_head.norm", hidden)

    def run_target(self, batch: Batch, pool: Tensor, *, kv_only: bool = False) -> Tensor:
        hidden = self.target.forward(batch, pool)
        return self.kernels.concat([hidden, self.kernels.rms_norm(hidden, self.target.norm)])

    def forward(
        self, batch: Batch, pool: Tensor, states: Tensor, *, kv_only: bool = False
    ) -> Tensor:
        kernels = self.kernels
        embedded = self.shards.all_reduce(kernels.embed(self.target.embeddings, batch))
        embedded = kernels.rms_norm(embedded, self.embedding_norm)
        states = kernels.rms_norm(states[: len(embedded)], self.state_norm)
        hidden = kernels.linear(kernels.concat([embedded, states]), self.eh_proj)
        cos_sin = kernels.rope_cos_sin(self.target.rope, batch)
        hidden = run_layers(self.layers, hidden, cos_sin, batch, pool, kv_only=kv_only)
        return hidden if kv_only else kernels.rms_norm(hidden, self.norm)

    def logits(self, outputs: Tensor) -> Tensor:
        local = self.kernels.linear(outputs, self.target.lm_head)
        return self.shards.all_gather_columns(local, self.arch.vocab_size).float()
