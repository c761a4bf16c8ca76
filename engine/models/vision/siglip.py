"""SmolVLM's vision tower and connector. It takes square tiles of one size."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.messages import Image
from baton.models.architecture import VisionConfig
from engine.models.builder import LayerBuilder
from engine.models.vision.vit import Block, LayerNorm, Linear, merge_windows, patches

_BLOCK_NAMES = (
    "layer_norm1",
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "self_attn.out_proj",
    "layer_norm2",
    "mlp.fc1",
    "mlp.fc2",
)


class Siglip:
    def __init__(
        self, builder: LayerBuilder, vision: VisionConfig, before_layer: Callable[[], None]
    ) -> None:
        tower, connector = builder.scope("model.vision_model"), builder.scope("model.connector")
        hidden, epsilon, side = vision.hidden_size, vision.norm_epsilon, vision.patch
        positions, merged = vision.table[0] * vision.table[1], hidden * vision.merge**2
        self.vision, self._before_layer = vision, before_layer
        self.embed = Linear(tower, "embeddings.patch_embedding", hidden, 3, side, side)
        table = tower.weights.get("embeddings.position_embedding.weight", positions, hidden)
        self.pos_embed = table.clone()
        self.blocks = [
            Block(tower.scope(f"encoder.layers.{index}"), vision, _BLOCK_NAMES, epsilon)
            for index in range(vision.layers)
        ]
        self.norm = LayerNorm(tower, "post_layernorm", hidden, epsilon)
        self.project = Linear(
            connector, "modality_projection.proj", builder.arch.hidden_size, merged, bias=False
        )

    def __call__(self, image: Image) -> Tensor:
        positions = self.pos_embed.to(torch.float32, copy=True)  # the matmul may overwrite it
        x = self.embed(patches(image, self.vision.patch).flatten(0, 1), positions)
        for block in self.blocks:
            self._before_layer()
            x = block(x)
        return self.project(merge_windows(self.norm(x), self.vision.table[1], self.vision.merge))
