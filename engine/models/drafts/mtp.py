"""Multi-token prediction: one more layer, stored in the target's checkpoint.

It shares the target's embedding and LM head. The checkpoint's copies of those are not read.
"""

import re

from msgspec.structs import astuple
from torch import Tensor

from engine.kernels.batch import Batch
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder, Layer, run_layers
from engine.models.drafts.base import DraftModel
from engine.models.layers.base import Cache, Step
from engine.models.loader.weights import WHOLE


class Mtp(DraftModel):
    def __init__(self, builder: LayerBuilder, target: Decoder) -> None:
        super().__init__(builder, target)
        assert self.arch.mtp_names
        layer, embedding_norm, state_norm, projection, norm = (
            re.sub(r"^model(?=\.)", target.arch.prefix, name)
            for name in astuple(self.arch.mtp_names)
        )
        self.state_width = hidden = self.arch.hidden_size
        self.embedding_norm = builder.norm(embedding_norm, hidden)
        self.state_norm = builder.norm(state_norm, hidden)
        self.eh_proj = builder.pack(builder.weights.matrix(projection, hidden, 2 * hidden, WHOLE))
        self.layers = [Layer(builder.scope(layer), 0)]
        self.norm = builder.norm(norm, hidden)

    def run_target(self, batch: Batch, cache: Cache, *, kv_only: bool = False) -> Tensor:
        hidden = self.target.forward(batch, cache)
        return self.kernels.concat([hidden, self.kernels.rms_norm(hidden, self.target.norm)])

    def forward(
        self, batch: Batch, cache: Cache, states: Tensor, *, kv_only: bool = False
    ) -> Tensor:
        kernels = self.kernels
        embedded = self.shards.all_reduce(kernels.embed(self.target.embeddings, batch))
        embedded = kernels.rms_norm(embedded, self.embedding_norm)
        states = kernels.rms_norm(states[: len(embedded)], self.state_norm)
        hidden = kernels.linear(kernels.concat([embedded, states]), self.eh_proj)
        cos_sin = kernels.rope_cos_sin(self.target.rope, batch)
        hidden = run_layers(self.layers, hidden, Step(batch, cos_sin, cache), kv_only=kv_only)
        return hidden if kv_only else kernels.rms_norm(hidden, self.norm)

    def logits(self, outputs: Tensor) -> Tensor:
        local = self.kernels.linear(outputs, self.target.lm_head)
        return self.shards.all_gather_columns(local, self.arch.vocab_size).float()
