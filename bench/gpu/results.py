"""What a run reports: checks that hold or fail, and measured figures."""

from typing import TypeAlias

Result: TypeAlias = dict


def check(name: str, ok: object, note: str = "") -> Result:
    return {"name": name, "ok": bool(ok), "note": note}


def figure(name: str, value: float, unit: str, note: str = "", **beside: float | None) -> Result:
    """Beside it may stand its `share` of a limit, the `target` for that, and a peer's `speedup`."""
    known = {key: number for key, number in beside.items() if number is not None}
    return {"name": name, "value": value, "unit": unit, "note": note, **known}


def line(result: Result) -> str:
    note = f" ({result['note']})" if result["note"] else ""
    if "ok" in result:
        return f"{'ok' if result['ok'] else 'FAILED':<7}{result['name']}{note}"
    parts = [f"{result['value']:.4g} {result['unit']}"]
    if "share" in result:
        parts.append(f"{result['share']:.0%} of the limit")
    if "target" in result:
        verdict = "met" if result["share"] >= result["target"] else "MISSED"
        parts.append(f"target {result['target']:.0%} {verdict}")
    if "speedup" in result:
        parts.append(f"{result['speedup']:.1f}x the peer")
    return f"{'':<7}{result['name']}: {', '.join(parts)}{note}"
