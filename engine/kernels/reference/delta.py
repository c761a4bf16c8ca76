"""The gated delta rule in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from baton.blocks import UNSETTLED_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.interface.delta import L2_EPSILON, DeltaKernels, DeltaRule, DeltaState
from engine.kernels.reference.base import ReferenceRows


class ReferenceDelta(ReferenceRows, DeltaKernels):
    def gated_delta(
        self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, state: DeltaState, batch: Batch
    ) -> Tensor:
        config = rule.config
        *qkv, z = qkvz.split([*config.channels, config.channels[2]], dim=1)
        inputs = _by_key_head([*qkv, *gates.chunk(2, dim=1)], config.key_heads).to(rule.dtype)
        inputs = pad(inputs, (0, config.ring_width - inputs.shape[2]))
        out = torch.empty(len(z), config.value_heads, config.value_dim)
        spans = zip(pairwise(batch.starts), batch.slots, batch.settled, strict=True)
        for (first, end), slot, settled in spans:
            own = DeltaState(*(part[slot] for part in state))
            out[first:end] = _run_span(
                inputs[first:end], rule, own, batch.positions[first], settled
            )
        return self.rms_norm(out, rule.norm).flatten(1) * silu(z)


def _by_key_head(parts: list[Tensor], heads: int) -> Tensor:
    """Returns [rows, key head, that head's columns of each part], which is the ring's order."""
    return torch.cat([part.unflatten(1, (heads, part.shape[1] // heads)) for part in parts], dim=2)


def _run_span(span: Tensor, rule: DeltaRule, state: DeltaState, start: int, settled: int) -> Tensor:
    config, end = rule.config, start + len(span)
    # Slot 0 may hold any position.
    stored = min(max(int(state.position[0]), start - UNSETTLED_TOKENS, 0), start)
    kept = max(stored, settled)

    earlier = torch.arange(stored - config.conv_width + 1, start)
    history = state.ring[:, earlier % config.ring_tokens].transpose(0, 1)
    history[earlier < 0] = 0
    tokens = zip(*_activate(torch.cat([history, span]).float(), rule), strict=True)

    matrix = state.matrices.clone() if start else torch.zeros(state.matrices.shape)
    outputs = []
    for position, (q, k, v, beta, decay) in enumerate(tokens, stored):
        if position == kept:
            state.matrices.copy_(matrix)
        matrix = matrix * decay
        matrix = matrix + k.mT * (beta * (v - k @ matrix))
        outputs.append(q @ matrix)

    latest = torch.arange(start, end)[-config.ring_tokens :]
    state.ring[:, latest % config.ring_tokens] = span[latest - start].transpose(0, 1)
    state.position.fill_(kept)
    return torch.stack(outputs[start - stored :]).view(len(span), config.value_heads, -1)


def _activate(inputs: Tensor, rule: DeltaRule) -> list[Tensor]:
    """Returns q, k, v, beta and the decay, each as [token, key head, group or 1, 1, width].

    The first rows of `inputs` are only the convolution's history.
    """
    config, heads, group = rule.config, rule.config.key_heads, rule.config.group
    taps = _by_key_head(list(rule.conv.split(config.channels, dim=1)), heads)
    channels = taps.shape[2]
    windows = inputs[..., :channels].unfold(0, config.conv_width, 1)
    mixed = silu((windows * taps.permute(1, 2, 0)).sum(3))
    q, k, v = mixed.split([size // heads for size in config.channels], dim=2)
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPSILON) for x in (q, k))
    b, a = inputs[config.conv_width - 1 :, :, channels : channels + 2 * group].chunk(2, dim=2)
    rates, bias = rule.decay_rates.view(heads, group), rule.decay_bias.view(heads, group)
    shared = q * config.key_dim**-0.5, k
    own = v, b.sigmoid(), torch.exp(-rates * softplus(a + bias))
    return [
        *(x[:, :, None, None] for x in shared),
        *(x.unflatten(2, (group, 1, -1)) for x in own),
    ]
