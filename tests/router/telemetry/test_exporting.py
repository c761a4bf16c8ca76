"""What the environment asks for, and what a collector's outage costs."""

import logging
import os
import time

import pytest

from router.telemetry import tracing
from router.telemetry.exporters import exporter_for
from router.telemetry.record import Record
from tests.router.fixtures import service
from tests.support.http import wait_for
from tests.support.otlp import Collector

NOWHERE = "http://127.0.0.1:1"  # nothing is sent in the test that names it


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    return lambda given: [monkeypatch.setenv(name, value) for name, value in given.items()]


@pytest.mark.parametrize(
    ("given", "kinds", "complaint"),
    [
        ({"SERVICE_NAME": "x", "EXPORTER_OTLP_PROTOCOL": "grpc"}, [None, None], ""),
        ({"EXPORTER_OTLP_ENDPOINT": NOWHERE}, ["http", "http"], ""),
        ({"EXPORTER_OTLP_ENDPOINT": NOWHERE, "SDK_DISABLED": "True"}, [None, None], ""),
        ({"EXPORTER_OTLP_ENDPOINT": NOWHERE, "TRACES_EXPORTER": "none"}, [None, "http"], ""),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": NOWHERE}, ["http", None], ""),
        (
            {"METRICS_EXPORTER": "otlp", "EXPORTER_OTLP_METRICS_PROTOCOL": "grpc"},
            [None, "grpc"],
            "",
        ),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_PROTOCOL": "json"}, [None, None], "not 'json'"),
        ({"TRACES_EXPORTER": "zipkin"}, [None, None], "must be otlp or none"),
    ],
)
def test_only_what_is_asked_for_is_exported(environment, caplog, given, kinds, complaint):
    environment({f"OTEL_{name}": value for name, value in given.items()})
    found = [exporter_for(signal) for signal in ("traces", "metrics")]
    assert [each and type(each).__module__.split(".")[4] for each in found] == kinds
    assert complaint in caplog.text if complaint else not caplog.text


def finish(observer, **headers):
    observer.finish(Record(protocol="http", operation="chat", headers=headers))


def test_the_sampler_is_obeyed_and_a_malformed_parent_is_ignored(tiny, environment):
    with Collector() as collector:
        environment(collector.environment | {"OTEL_TRACES_SAMPLER": "parentbased_always_off"})
        observer = service(tiny).observer
        for parent in ("", "00-zz", f"00-{'a' * 32}-{'1' * 16}-00", f"00-{'b' * 32}-{'1' * 16}-01"):
            finish(observer, traceparent=parent)
        observer._tracing.close()
    assert {span.trace for span in collector.spans()} == {"b" * 32}


def test_an_outage_is_logged_once_makes_no_spans_and_ends(tiny, environment, caplog, monkeypatch):
    caplog.set_level(logging.WARNING)
    with Collector() as collector:
        environment(collector.environment | {"OTEL_BSP_SCHEDULE_DELAY": "10"})
        observer, collector.status = service(tiny).observer, 401
        finish(observer)
        wait_for(lambda: caplog.messages)
        with monkeypatch.context() as patch:
            patch.setattr(tracing, "write_spans", None)
            finish(observer)
        for status in (401, 200):
            collector.status, observer._tracing._next_probe = status, 0
            finish(observer)
            time.sleep(0.2)
        wait_for(lambda: len(caplog.messages) > 1)
        observer._tracing.close()
    began, ended = caplog.messages
    assert "401" in began
    assert ended == "The collector takes traces again."


def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_end(tiny, environment, caplog):
    with Collector() as collector:
        limits = {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2"}
        environment(collector.environment | limits | {"OTEL_EXPORTER_OTLP_TIMEOUT": "300"})
        collector.answering.clear()
        observer, began = service(tiny).observer, time.monotonic()
        for _ in range(200):
            finish(observer)
        observer._tracing.close()
        assert time.monotonic() - began < 10
        assert collector.headers
        assert len(caplog.messages) <= 2
        collector.answering.set()
        wait_for(lambda: len(collector.spans()) >= 8)
    assert len(collector.spans()) <= 10
