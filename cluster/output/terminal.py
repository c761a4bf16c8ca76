"""Escapes untrusted text and formats numbers for a terminal."""

import re

# Control characters other than tab and line feed, and bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Escapes one character at a time, so a stream may be split anywhere. JSON stays valid."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r", ""))


def show_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def show_dollars(amount: float) -> str:
    if 0 < amount < 0.1:  # keeps two significant digits
        exponent = int(f"{amount:.1e}".partition("e")[2])
        return f"${amount:.{1 - exponent}f}"
    return f"${amount:,.2f}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
