"""Kimi K2.5's vision tower and projector. It encodes an image of any size without tiling."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, interpolate

from baton.messages import Image
from baton.models.architecture import VisionConfig
from engine.models.builder import LayerBuilder
from engine.models.vision.vit import Block, LayerNorm, Linear, merge_windows, patches

_BLOCK_NAMES = ("norm0", "wqkv", "wo", "norm1", "mlp.fc0", "mlp.fc1")
_EPSILON = 1e-5
_ROPE_THETA = 10_000


class MoonVit:
    def __init__(
        self, builder: LayerBuilder, vision: VisionConfig, before_layer: Callable[[], None]
    ) -> None:
        tower, projector = builder.scope("vision_tower"), builder.scope("mm_projector")
        hidden, merged = vision.hidden_size, vision.hidden_size * vision.merge**2
        self.vision, self._before_layer = vision, before_layer
        self.embed = Linear(tower, "patch_embed.proj", hidden, 3, vision.patch, vision.patch)
        table = tower.weights.get("patch_embed.pos_emb.weight", *vision.table, hidden)
        self.pos_embed = table.clone()
        self.blocks = [
            Block(tower.scope(f"encoder.blocks.{index}"), vision, _BLOCK_NAMES, _EPSILON)
            for index in range(vision.layers)
        ]
        self.norm = LayerNorm(tower, "encoder.final_layernorm", hidden, _EPSILON)
        self.projector_norm = LayerNorm(projector, "pre_norm", hidden, vision.norm_epsilon)
        self.up = Linear(projector, "proj.0", merged, merged)
        self.down = Linear(projector, "proj.2", builder.arch.hidden_size, merged)

    def __call__(self, image: Image) -> Tensor:
        grid = patches(image, self.vision.patch)
        rows, columns, _ = grid.shape
        table = self.pos_embed.float().permute(2, 0, 1)[None]
        positions = interpolate(table, (rows, columns), mode="bicubic")[0].flatten(1).T
        head_dim = self.vision.hidden_size // self.vision.heads
        rope = _rope_2d(rows, columns, head_dim).to(table.device)

        def rotate(x: Tensor) -> Tensor:
            pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * rope).flatten(-2).to(x.dtype)

        x = self.embed(grid.flatten(0, 1), positions.contiguous())
        for block in self.blocks:
            self._before_layer()
            x = block(x, rotate)
        merged = merge_windows(self.projector_norm(self.norm(x)), columns, self.vision.merge)
        return self.down(gelu(self.up(merged)))


def _rope_2d(rows: int, columns: int, width: int) -> Tensor:
    """2D RoPE as complex [patches, width / 2]. Pairs alternate between the column and the row."""
    frequencies = _ROPE_THETA ** (-torch.arange(0, width, 4) / width)
    coordinates = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    angles = (coordinates[:, None, :] * frequencies[:, None]).flatten(1)
    return torch.polar(torch.ones_like(angles), angles)
