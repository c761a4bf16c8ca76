"""Makes all of a request's spans once it has ended, from its record."""

import time
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes import http_attributes as http
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from baton.messages import Submit
from router.dispatch.timeline import AttemptTimes, Transfer
from router.telemetry.record import Record

_WORKER, _QUEUED = "baton.worker.id", "baton.queue_time"


def write_spans(tracer: Tracer, record: Record, client: Context) -> Span:
    """Returns the root span."""
    writer = _Writer(tracer, time.time_ns() - time.monotonic_ns())
    kind = SpanKind.CONSUMER if record.protocol in ("batch", "background") else SpanKind.SERVER
    name = f"{record.operation} {record.model}".strip()
    root = tracer.start_span(name, client, kind, start_time=writer.time(record.arrived))
    if root.is_recording():
        root.set_attributes(_without_none(_request_attrs(record)))
        # By OpenTelemetry's conventions, a 4xx status is not a server error.
        if (problem := record.problem) and (record.outcome == "failed" or problem.status >= 500):
            root.set_status(StatusCode.ERROR, problem.code)
        placed = record.attempts[0].placed if record.attempts else record.ended
        writer.span("router", root, record.arrived, placed, {})
        for number, attempt in enumerate(record.attempts, 1):
            writer.attempt(root, number, attempt, attempt.ended or record.ended)
    root.end(writer.time(record.ended))
    return root


@dataclass
class _Writer:
    tracer: Tracer
    offset: int  # from the monotonic clock to Unix time, in nanoseconds

    def time(self, moment: float) -> int:
        return self.offset + int(moment * 1e9)

    def span(
        self,
        name: str,
        parent: Span,
        start: float,
        end: float,
        attrs: dict[str, Any],
        error: str | None = None,
    ) -> Span:
        context, known = set_span_in_context(parent, Context()), _without_none(attrs)
        span = self.tracer.start_span(name, context, attributes=known, start_time=self.time(start))
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end(self.time(end))
        return span

    def attempt(self, root: Span, number: int, times: AttemptTimes, end: float) -> None:
        reason = times.end_reason
        attrs = {"baton.attempt": number, _WORKER: times.decode, "baton.attempt.end": reason}
        error = "the worker was lost" if reason == "lost" else None
        span = self.span("attempt", root, times.placed, end, attrs, error)
        if reason == "refused":
            return
        started = times.starts[times.decode][0] if times.decode in times.starts else None
        decoding = started if times.prefill else times.first_token
        self._prefill(span, times, times.prefilled or decoding or end)
        for transfer in times.transfers:
            self._transfer(span, times, transfer)
        if decoding is not None:
            attrs = {_WORKER: times.decode, "baton.output_tokens": times.tokens}
            self.span("decode", span, decoding, end, attrs, error)

    def _prefill(self, parent: Span, times: AttemptTimes, end: float) -> None:
        worker = times.prefill or times.decode
        attrs: dict[str, Any] = {_WORKER: worker, "baton.prefill.local": times.prefill is None}
        if worker in times.starts:
            at, start = times.starts[worker]
            skipped = max(start.cached_tokens, start.fetched_tokens)
            attrs |= {_QUEUED: at - times.placed, "baton.cached_tokens": skipped}
        self.span("prefill", parent, times.placed, end, attrs)

    def _transfer(self, parent: Span, times: AttemptTimes, transfer: Transfer) -> None:
        notice = transfer.notice
        attrs = {
            _WORKER: transfer.reader,
            "baton.transfer.source": notice.holder,
            "baton.transfer.blocks": notice.blocks,
            "baton.transfer.bytes": transfer.size,
            "baton.transfer.read_time": notice.read_seconds,
        }
        start = max(transfer.ended - notice.seconds, times.placed)
        self.span("transfer", parent, start, transfer.ended, attrs, notice.failure)


def _request_attrs(record: Record) -> dict[str, Any]:
    attrs: dict[str, Any] = {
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
        attrs[http.HTTP_REQUEST_METHOD], attrs[http.HTTP_ROUTE] = record.method, record.route
        attrs[http.HTTP_RESPONSE_STATUS_CODE] = record.status
    elif record.protocol == "grpc":
        attrs |= {"rpc.system.name": "grpc", "rpc.method": record.route}
    if record.state and (usage := record.usage):
        finishes = [choice.finish for choice in record.state.log.choices if choice.finish]
        attrs |= _settings(record.state.submit) | {
            gen_ai.GEN_AI_RESPONSE_ID: record.id,
            gen_ai.GEN_AI_RESPONSE_MODEL: record.model,
            gen_ai.GEN_AI_RESPONSE_FINISH_REASONS: finishes or None,
            gen_ai.GEN_AI_USAGE_INPUT_TOKENS: usage.prompt_tokens,
            gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: usage.cached_tokens,
            gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: usage.completion_tokens,
            gen_ai.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS: usage.reasoning_tokens,
        }
    return attrs


def _settings(submit: Submit) -> dict[str, Any]:
    return {
        gen_ai.GEN_AI_REQUEST_MAX_TOKENS: submit.max_tokens,
        gen_ai.GEN_AI_REQUEST_CHOICE_COUNT: submit.choices,
        gen_ai.GEN_AI_REQUEST_TEMPERATURE: float(submit.sampling.temperature),
        gen_ai.GEN_AI_REQUEST_TOP_P: float(submit.sampling.top_p),
    }


def _without_none(attrs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if value is not None}
