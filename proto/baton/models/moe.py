"""The shape of a model's MoE layers."""

from typing import Literal

from msgspec import Struct


class ClampedSwiglu(Struct, frozen=True, kw_only=True):
    """g * sigmoid(alpha * g) * (u + 1), with g = min(gate, limit), u = clamp(up, -limit, limit)."""

    alpha: float
    limit: float


class MoENames(Struct, frozen=True, kw_only=True):
    """Where a checkpoint has a layer's MoE. The other names are within `module`."""

    module: str = "mlp"
    gate: str = "gate"
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"
    # The tensors that hold all experts' gate and up rows, and all their down rows, as [experts,
    # outputs, inputs]. A checkpoint without them has modules such as `experts.0.gate_proj`.
    stacked: tuple[str, str] | None = None


class MoEConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # the MoE layers; the others have a dense MLP
    count: int  # routed experts
    chosen: int  # top-k experts per token
    size: int  # an expert's intermediate size
    shared_size: int = 0  # the intermediate size of all shared experts together
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid adds a bias for top-k selection
    normalize: bool = True  # the chosen experts' weights sum to `scale`
    scale: float = 1.0
    groups: int = 1  # for grouped top-k
    chosen_groups: int = 1
    gate_bias: bool = False  # is added to the gate's logits
    expert_bias: bool = False  # in tensors named as `names.stacked`, with `_bias` appended
    swiglu: ClampedSwiglu | None = None  # the routed experts' activation, if not silu(gate) * up
    shared_gate: bool = False  # the shared experts' output is scaled by the sigmoid of one logit
    # In the stacked tensors, gate and up rows alternate, and unquantized matrices are transposed.
    interleaved: bool = False
    names: MoENames = MoENames()
