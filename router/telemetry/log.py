"""Logs one line of JSON for each request. It never contains body text or an API key."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from router.telemetry.record import Record

logger = logging.getLogger("router.requests")


def log_bare_lines() -> None:
    """Writes request lines to the real stderr, since Serve's `sys.stderr` would add a prefix."""
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.__stderr__)], False
    logger.setLevel(logging.getLogger("router").level or logging.INFO)


def log_request(record: Record, trace_id: str | None) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    caller, problem, ttft = record.caller, record.problem, record.ttft
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "event": "request",
        "request_id": record.request_id,
        "trace_id": trace_id,
        "protocol": record.protocol,
        "method": record.method,
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "error": problem and problem.code,
        "account": caller and caller.account,
        "key_id": (caller and caller.key) or None,
        "model": record.model or None,
        "seconds": round(record.ended - record.arrived, 4),
        "ttft": ttft and round(ttft, 4),
    } | _generation_fields(record)
    logger.info("%s", json.dumps({k: v for k, v in fields.items() if v is not None}))


def _generation_fields(record: Record) -> dict[str, Any]:
    if not (usage := record.usage):
        return {}
    last = record.attempts[-1]
    return {
        "response_id": record.id,
        "input_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "attempts": len(record.attempts),
        "decode": last.decode,
        "prefill": last.prefill or "local",
    }
