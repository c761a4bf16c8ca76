"""Reads which layers have a sliding window."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture, WindowConfig
from baton.models.families.common import Config, Count, convert

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Window(Struct):
    use_sliding_window: bool = False
    sliding_window: Count = 0
    layer_types: list[str] | None = None


def window_tokens(raw: Config) -> int:
    """Returns the length of the window, or 0 if it is switched off."""
    config = convert(raw, _Window)
    return config.sliding_window if config.use_sliding_window else 0


def with_window(shape: Architecture, raw: Config, usual_layers: Iterable[int]) -> Architecture:
    """`usual_layers` are those that have the window if the config has no `layer_types`."""
    kinds, tokens = convert(raw, _Window).layer_types, window_tokens(raw)
    if kinds is None:
        layers = tuple(usual_layers) if tokens else ()
    else:
        if others := set(kinds) - {_FULL, _SLIDING}:
            raise SetupError(f"layer_types has {min(others)!r}, which is not supported")
        layers = tuple(index for index, kind in enumerate(kinds) if kind == _SLIDING)
        if layers and len(kinds) != shape.layers:
            raise SetupError(f"layer_types has {len(kinds)} entries for {shape.layers} layers")
        if layers and not tokens:
            raise SetupError(
                f"layer_types has {_SLIDING!r}, but sliding_window or use_sliding_window is not set"
            )
    # A window as long as the context hides nothing, and blocks hold KV more cheaply than states.
    if not layers or tokens >= shape.max_positions:
        return shape
    return replace(shape, window=WindowConfig(layers=layers, tokens=tokens))
