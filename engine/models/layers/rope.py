"""Rotary frequencies, with the scalings that stretch a model's context."""

import math

import torch
from torch import Tensor

from baton.models.architecture import RopeConfig
from engine.kernels.interface import Rope


def make_rope(config: RopeConfig, width: int) -> Rope:
    frequencies = 1 / config.rope_theta ** (torch.arange(0, width, 2).float() / width)
    match config.rope_type:
        case "linear":
            return Rope(frequencies / config.factor, 1)
        case "llama3":
            return Rope(_stretch(frequencies, _llama3_share(config, frequencies), config), 1)
        case "yarn":
            stretched = _stretch(frequencies, _yarn_share(config, width), config)
            return Rope(stretched, _yarn_scale(config))
    return Rope(frequencies, 1)


def _stretch(frequencies: Tensor, share: Tensor, config: RopeConfig) -> Tensor:
    """Slows each frequency by its `share` of the full factor."""
    share = share.clamp(0, 1)
    return frequencies / config.factor * share + frequencies * (1 - share)


def _llama3_share(config: RopeConfig, frequencies: Tensor) -> Tensor:
    turns = config.original_max_position_embeddings * frequencies / math.tau
    low, high = config.low_freq_factor, config.high_freq_factor
    return (high - turns) / max(high - low, 1e-6)


def _yarn_share(config: RopeConfig, width: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelength = config.original_max_position_embeddings / turns
        return width / 2 * math.log(wavelength / math.tau, config.rope_theta)

    first, last = pair_that_makes(config.beta_fast), pair_that_makes(config.beta_slow)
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
