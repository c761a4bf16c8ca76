"""What a run reports: checks that hold or fail, and measured figures."""

from collections.abc import Sequence
from typing import TypeAlias

Result: TypeAlias = dict


def check(name: str, ok: object, note: str = "") -> Result:
    return {"name": name, "ok": bool(ok), "note": note}


def figure(
    name: str,
    value: float,
    unit: str,
    note: str = "",
    shares: Sequence[float] = (),
    speedup: float | None = None,
) -> Result:
    """`shares` are the median, highest and lowest fractions of a roofline limit."""
    result = {"name": name, "value": value, "unit": unit, "note": note}
    if shares:
        result |= {"share": shares[0], "range": [shares[2], shares[1]]}
    return result | ({"speedup": speedup} if speedup else {})


def line(result: Result) -> str:
    note = f" ({result['note']})" if result["note"] else ""
    if "ok" in result:
        return f"{'ok' if result['ok'] else 'FAILED':<7}{result['name']}{note}"
    parts = [f"{result['value']:.4g} {result['unit']}"]
    if "share" in result:
        parts.append(
            "{:.1%} ({:.1%}-{:.1%}) of the limit".format(result["share"], *result["range"])
        )
    if "speedup" in result:
        parts.append(f"{result['speedup']:.1f}x the peer")
    return f"{'':<7}{result['name']}: {', '.join(parts)}{note}"
