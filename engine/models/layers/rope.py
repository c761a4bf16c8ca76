"""RoPE frequencies, with the linear, Llama 3 and YaRN scalings that extend a model's context."""

import math

import torch
from torch import Tensor

from baton.models.architecture import Architecture, RopeConfig
from engine.kernels.interface.base import Rope


def make_rope(config: RopeConfig, width: int) -> Rope:
    frequencies = 1 / config.rope_theta ** (torch.arange(0, width, 2).float() / width)
    match config.rope_type:
        case "linear":
            return Rope(frequencies / config.factor, 1)
        case "llama3":
            return Rope(_interpolate(frequencies, _llama3_ramp(config, frequencies), config), 1)
        case "yarn":
            scaled = _interpolate(frequencies, _yarn_ramp(config, width), config)
            return Rope(scaled, _yarn_scale(config))
    return Rope(frequencies, 1)


def rope_on(device: torch.device, arch: Architecture) -> Rope:
    rope = make_rope(arch.rope, arch.rotary_dim or arch.head_dim)
    return rope._replace(frequencies=rope.frequencies.to(device))


def _interpolate(frequencies: Tensor, ramp: Tensor, config: RopeConfig) -> Tensor:
    """Interpolates each frequency between its own value (ramp 0) and that over `factor` (1)."""
    ramp = ramp.clamp(0, 1)
    return frequencies / config.factor * ramp + frequencies * (1 - ramp)


def _llama3_ramp(config: RopeConfig, frequencies: Tensor) -> Tensor:
    periods = config.original_max_position_embeddings * frequencies / math.tau
    low, high = config.low_freq_factor, config.high_freq_factor
    return (high - periods) / max(high - low, 1e-6)


def _yarn_ramp(config: RopeConfig, width: int) -> Tensor:
    def correction_dim(periods: float) -> float:
        wavelength = config.original_max_position_embeddings / periods
        return width / 2 * math.log(wavelength / math.tau, config.rope_theta)

    first, last = correction_dim(config.beta_fast), correction_dim(config.beta_slow)
    if config.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return (torch.arange(width // 2) - first) / (last - first or 1e-3)


def _yarn_scale(config: RopeConfig) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(config.factor, 1))

    if config.attention_factor is not None:
        return config.attention_factor
    if config.mscale and config.mscale_all_dim:
        return magnitude(config.mscale) / magnitude(config.mscale_all_dim)
    return magnitude(1)
