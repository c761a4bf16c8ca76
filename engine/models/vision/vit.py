"""What the vision towers share. Products use the kernels, and the rest is plain torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from baton.messages import Image
from baton.models.architecture import VisionConfig
from engine.models.builder import LayerBuilder


class Linear:
    """Several names make one matrix of all their rows."""

    def __init__(
        self, builder: LayerBuilder, names: str, outputs: int, *inputs: int, bias: bool = True
    ) -> None:
        def joined(kind: str, *shape: int) -> Tensor:
            return torch.cat(
                [builder.weights.get(f"{name}.{kind}", *shape) for name in names.split()]
            )

        weight = joined("weight", outputs, *inputs).flatten(1)
        self.ops = builder.kernels
        self.matrix = builder.kernels.pack(weight, joined("bias", outputs) if bias else None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.ops.device, self.ops.dtype).contiguous()
        return self.ops.linear(x, self.matrix, None if residual is None else residual.to(x.dtype))


class LayerNorm:
    def __init__(self, builder: LayerBuilder, name: str, width: int, epsilon: float) -> None:
        self.weight = builder.weights.get(f"{name}.weight", width).to(builder.kernels.dtype)
        self.bias = builder.weights.get(f"{name}.bias", width).to(builder.kernels.dtype)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class Block:
    """`names` are those of the first norm, QKV, the output, the second norm, and the MLP's two."""

    def __init__(
        self, builder: LayerBuilder, vision: VisionConfig, names: tuple[str, ...], epsilon: float
    ) -> None:
        hidden, inner = vision.hidden_size, vision.mlp_size
        first_norm, qkv, output, second_norm, up, down = names
        self.heads = vision.heads
        self.attention_norm = LayerNorm(builder, first_norm, hidden, epsilon)
        self.qkv = Linear(builder, qkv, 3 * hidden // len(qkv.split()), hidden)
        self.output = Linear(builder, output, hidden, hidden)
        self.mlp_norm = LayerNorm(builder, second_norm, hidden, epsilon)
        self.up, self.down = (
            Linear(builder, up, inner, hidden),
            Linear(builder, down, hidden, inner),
        )

    def __call__(self, x: Tensor, rotate: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1))
        # With a batch axis, torch attends in tiles and builds no patches-by-patches matrix.
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]
        mixed = scaled_dot_product_attention(rotate(queries), rotate(keys), values)
        x = self.output(mixed[0].transpose(0, 1).flatten(1), x)
        return self.down(gelu(self.up(self.mlp_norm(x)), approximate="tanh"), x)


def patches(image: Image, side: int) -> Tensor:
    """Normalised to -1..1, as [row, column, channel x y x x]."""
    pixels = torch.from_numpy(np.frombuffer(image.pixels, np.uint8).astype(np.float32))
    grid = (pixels / 255 * 2 - 1).view(image.height // side, side, image.width // side, side, 3)
    return grid.permute(0, 2, 4, 1, 3).flatten(2)


def merge_windows(x: Tensor, columns: int, side: int) -> Tensor:
    """Makes one row of each square of `side` by `side` patches."""
    windows = x.view(-1, side, columns // side, side, x.shape[1]).transpose(1, 2)
    return windows.flatten(2).flatten(0, 1)
