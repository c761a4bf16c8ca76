"""The shape of a model's MoE layers."""

from typing import Literal

from msgspec import Struct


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
    int4: bool = False
