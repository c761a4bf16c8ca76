"""Makes all of a request's spans once it has ended, from its record."""

import time
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes import http_attributes as http
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from router.dispatch.request_state import RequestState
from router.dispatch.timeline import Leg, Transfer
from router.telemetry.record import Record

_WORKER, _QUEUED = "baton.worker.id", "baton.queue_time"


def write_spans(tracer: Tracer, record: Record, client: Context) -> Span:
    """Gives the root."""
    writer = _Writer(tracer, time.time_ns() - time.monotonic_ns())
    kind = SpanKind.CONSUMER if record.protocol == "batch" else SpanKind.SERVER
    name = f"{record.operation} {record.model}".strip()
    root = tracer.start_span(name, client, kind, start_time=writer.time(record.arrived))
    if root.is_recording():
        root.set_attributes(_known(_request_facts(record)))
        # By the conventions a 4xx is no error of the server's.
        if (problem := record.problem) and (record.outcome == "failed" or problem.status >= 500):
            root.set_status(StatusCode.ERROR, problem.code)
        placed = record.legs[0].placed if record.legs else record.ended
        writer.span("router", root, record.arrived, placed, {})
        for number, leg in enumerate(record.legs, 1):
            writer.attempt(root, number, leg, leg.left or record.ended)
    root.end(writer.time(record.ended))
    return root


@dataclass
class _Writer:
    tracer: Tracer
    offset: int  # from the monotonic clock to the time of day, in nanoseconds

    def time(self, moment: float) -> int:
        return self.offset + int(moment * 1e9)

    def span(
        self,
        name: str,
        parent: Span,
        start: float,
        end: float,
        facts: dict[str, Any],
        error: str | None = None,
    ) -> Span:
        context, known = set_span_in_context(parent, Context()), _known(facts)
        span = self.tracer.start_span(name, context, attributes=known, start_time=self.time(start))
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end(self.time(end))
        return span

    def attempt(self, root: Span, number: int, leg: Leg, end: float) -> None:
        facts = {"baton.attempt": number, _WORKER: leg.decode, "baton.attempt.end": leg.departure}
        error = "the worker was lost" if leg.departure == "lost" else None
        span = self.span("attempt", root, leg.placed, end, facts, error)
        if leg.departure == "refused":
            return
        started = leg.starts[leg.decode][0] if leg.decode in leg.starts else None
        decoding = started if leg.prefill else leg.first_token
        self._prefill(span, leg, leg.filled or decoding or end)
        for transfer in leg.transfers:
            self._transfer(span, leg, transfer)
        if decoding is not None:
            facts = {_WORKER: leg.decode, "baton.output_tokens": leg.tokens}
            self.span("decode", span, decoding, end, facts, error)

    def _prefill(self, parent: Span, leg: Leg, end: float) -> None:
        worker = leg.prefill or leg.decode
        facts: dict[str, Any] = {_WORKER: worker, "baton.prefill.local": leg.prefill is None}
        if worker in leg.starts:
            at, start = leg.starts[worker]
            skipped = max(start.cached_tokens, start.fetched_tokens)
            facts |= {_QUEUED: at - leg.placed, "baton.cached_tokens": skipped}
        self.span("prefill", parent, leg.placed, end, facts)

    def _transfer(self, parent: Span, leg: Leg, transfer: Transfer) -> None:
        notice = transfer.notice
        facts = {
            _WORKER: transfer.reader,
            "baton.transfer.source": notice.holder,
            "baton.transfer.blocks": notice.blocks,
            "baton.transfer.bytes": transfer.size,
            "baton.transfer.read_time": notice.read_seconds,
        }
        start = max(transfer.ended - notice.seconds, leg.placed)
        self.span("transfer", parent, start, transfer.ended, facts, notice.failure)


def _request_facts(record: Record) -> dict[str, Any]:
    facts: dict[str, Any] = {
        gen_ai.GEN_AI_OPERATION_NAME: record.operation,
        gen_ai.GEN_AI_PROVIDER_NAME: "baton",
        gen_ai.GEN_AI_REQUEST_MODEL: record.model or None,
        gen_ai.GEN_AI_RESPONSE_TIME_TO_FIRST_CHUNK: record.ttft,
        ERROR_TYPE: record.problem and record.problem.code,
        "baton.request.id": record.request_id,
        "baton.outcome": record.outcome,
        "baton.account": record.caller and record.caller.account,
    }
    if record.protocol == "http":
        facts[http.HTTP_REQUEST_METHOD], facts[http.HTTP_ROUTE] = record.method, record.route
        facts[http.HTTP_RESPONSE_STATUS_CODE] = record.status
    elif record.protocol == "grpc":
        facts |= {"rpc.system.name": "grpc", "rpc.method": record.route}
    if record.ticket and (usage := record.usage):
        facts |= _settings(record.ticket) | {
            gen_ai.GEN_AI_RESPONSE_ID: record.id,
            gen_ai.GEN_AI_RESPONSE_MODEL: record.model,
            gen_ai.GEN_AI_RESPONSE_FINISH_REASONS: record.ticket.lifecycle.finishes or None,
            gen_ai.GEN_AI_USAGE_INPUT_TOKENS: usage.prompt_tokens,
            gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: usage.cached_tokens,
            gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: usage.completion_tokens,
            gen_ai.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS: usage.reasoning_tokens,
        }
    return facts


def _settings(ticket: RequestState) -> dict[str, Any]:
    submit = ticket.lifecycle.submit
    return {
        gen_ai.GEN_AI_REQUEST_MAX_TOKENS: submit.max_tokens,
        gen_ai.GEN_AI_REQUEST_CHOICE_COUNT: submit.choices,
        gen_ai.GEN_AI_REQUEST_TEMPERATURE: float(submit.sampling.temperature),
        gen_ai.GEN_AI_REQUEST_TOP_P: float(submit.sampling.top_p),
    }


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value is not None}
