"""Reads the moment at which a key expires, as people write it."""

from contextlib import suppress
from datetime import UTC, datetime

from router.batch.outbox import timestamp
from router.errors import invalid

_LATEST = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()
_FORMS = "a time such as 2030-01-31T18:00:00Z, a date such as 2030-01-31, or Unix seconds"


def read_expiry(given: str | float | None, now: float) -> float | None:
    """Returns Unix seconds. A date means its start, and a time without an offset is in UTC."""
    if given is None:
        return None
    seconds = _seconds_of(given) if isinstance(given, str) else given
    if not seconds >= 0:  # NaN too
        raise invalid("expires_at", f"it should be {_FORMS}")
    if seconds > _LATEST:
        raise invalid("expires_at", "it is after the year 9999; give seconds, not milliseconds")
    if seconds <= now:
        raise invalid("expires_at", f"{timestamp(seconds)} is in the past")
    return seconds


def _seconds_of(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise invalid("expires_at", f"it should be {_FORMS}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
