"""Plans a sliding window as full attention if no sequence can outgrow it."""

from msgspec.structs import replace

from baton.models.architecture import Architecture


def without_idle_window(shape: Architecture, max_context: int) -> Architecture:
    """The results are the same, and blocks can be reused at any length, which states cannot."""
    if not shape.window or max_context > shape.window.tokens:
        return shape
    return replace(shape, window=None, max_positions=min(shape.max_positions, shape.window.tokens))
