"""The kernels that multiply by weights: embeddings, linear layers and MoE."""

from typing import NamedTuple, Protocol

from torch import Tensor

from baton.models.moe import ClampedSwiglu, MoEConfig
from engine.kernels.batch import Batch
from engine.kernels.interface.base import RowKernels
from engine.kernels.interface.weights import Matrix, Weight, stack, take_rows


class Experts(NamedTuple):
    """This rank's routed experts, each projection as one stack.

    With biases, an expert gives down(activation(gate_up(x) + bias)) + bias, before it is weighted.
    """

    gate_up: Matrix
    down: Matrix
    swiglu: ClampedSwiglu | None = None  # the activation, if it is not silu(gate) * up


class MoEGate(NamedTuple):
    config: MoEConfig
    matrix: Matrix  # never quantized; its own bias, if it has one, is added to the logits
    bias: Tensor | None  # float32; sigmoid scoring has one, and softmax has none


class MatmulKernels(RowKernels, Protocol):
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Packs an [outputs, inputs] matrix for `linear`, `embed` or `Experts.down`."""

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Packs gate_proj's rows followed by up_proj's, for `gated_linear` or `fused_moe`."""

    def pack_stack(
        self, weight: Weight, count: int, *, gated: bool, bias: Tensor | None = None
    ) -> Matrix:
        """Packs `count` matrices of one shape, whose rows follow one another, as a `stack`."""
        pack, rows = self.pack_gated if gated else self.pack, Matrix.of(weight).outputs // count
        cuts = (slice(index * rows, (index + 1) * rows) for index in range(count))
        return stack([pack(take_rows(weight, c), None if bias is None else bias[c]) for c in cuts])

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        """Returns [tokens, hidden], with zeros for tokens and images that another rank embeds.

        The matrix is never `Scaled`.
        """

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """Returns residual + scale * (x @ matrix.T + bias).

        Stacked matrices form a batched matmul: [tokens, n x inputs] -> [tokens, n x outputs].
        """

    def linear_pair(self, x: Tensor, first: Matrix, second: Matrix) -> tuple[Tensor, Tensor]:
        return self.linear(x, first), self.linear(x, second)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns silu(gate(x)) * up(x), the first half of a SwiGLU MLP."""

    def select_experts(self, x: Tensor, gate: MoEGate) -> Tensor:
        """Returns `routes`, float32 [tokens, 2 x top_k]: ascending expert ids, then weights.

        An all-zero (padding) token may get -1 for every id, since its output is zero anyway.
        """

    def route_and_gate(self, x: Tensor, gate: MoEGate, shared: Matrix) -> tuple[Tensor, Tensor]:
        """Returns the routes, and the first half of the shared expert."""
        return self.select_experts(x, gate), self.gated_linear(x, shared)

    def fused_moe(
        self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
    ) -> Tensor:
        """Returns residual + scale * the weighted sum of the routed experts on this rank."""
