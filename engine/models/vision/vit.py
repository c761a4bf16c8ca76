"""The ViT layers that the vision towers share. Matmuls use the kernels; the rest is plain torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from baton.messages import Image
from baton.models.architecture import VisionConfig
from engine.models.builder import LayerBuilder


class Linear:
    """`names` may list several tensors, separated by spaces, which are fused into one matrix."""

    def __init__(
        self, builder: LayerBuilder, names: str, outputs: int, *inputs: int, bias: bool = True
    ) -> None:
        def joined(kind: str, *shape: int) -> Tensor:
            return torch.cat([builder.weights.get(f"{n}.{kind}", *shape) for n in names.split()])

        if len(inputs) == 1:
            weight = torch.cat([builder.weights.plain(n, outputs, *inputs) for n in names.split()])
        else:
            weight = joined("weight", outputs, *inputs).flatten(1)
        self.kernels = builder.kernels
        self.matrix = builder.kernels.pack(weight, joined("bias", outputs) if bias else None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.kernels.device, self.kernels.dtype).contiguous()
        return self.kernels.linear(
            x, self.matrix, None if residual is None else residual.to(x.dtype)
        )


class LayerNorm:
    def __init__(self, builder: LayerBuilder, name: str, width: int, epsilon: float) -> None:
        self.weight = builder.weights.get(f"{name}.weight", width).to(builder.kernels.dtype)
        self.bias = builder.weights.get(f"{name}.bias", width).to(builder.kernels.dtype)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class Block:
    """`names` are the tensor names of the first norm, QKV, output, second norm, up and down."""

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
        self.up = Linear(builder, up, inner, hidden)
        self.down = Linear(builder, down, hidden, inner)

    def __call__(self, x: Tensor, rotate: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1))
        # Only with a batch axis does torch use its tiled attention, which stores no score matrix.
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]
        out = scaled_dot_product_attention(rotate(queries), rotate(keys), values)
        x = self.output(out[0].transpose(0, 1).flatten(1), x)
        return self.down(gelu(self.up(self.mlp_norm(x)), approximate="tanh"), x)


def patches(image: Image, side: int) -> Tensor:
    """Returns patches normalized to -1..1, as [row, column, channels x side x side]."""
    pixels = torch.from_numpy(np.frombuffer(image.pixels, np.uint8).astype(np.float32))
    grid = (pixels / 255 * 2 - 1).view(image.height // side, side, image.width // side, side, 3)
    return grid.permute(0, 2, 4, 1, 3).flatten(2)


def merge_windows(x: Tensor, columns: int, side: int) -> Tensor:
    """Concatenates each square of `side` x `side` patches into one token."""
    windows = x.view(-1, side, columns // side, side, x.shape[1]).transpose(1, 2)
    return windows.flatten(2).flatten(0, 1)
