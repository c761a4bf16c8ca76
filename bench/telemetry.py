"""What telemetry costs in throughput: `python -m bench.telemetry [--rounds N] [FLAG...]`.

The flags go to `baton serve`. Routers read `OTEL_*` when they start, so three clusters run side by
side, and take turns under load. Every request is traced, and metrics are sent each second.
"""

import argparse
import asyncio
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from unittest.mock import patch

from bench.common.figures import measure, spread
from bench.common.launched import launched
from bench.common.load import Target, run_load, succeeded
from bench.common.workload import Workload
from cluster.hardware.machine import reserve_ports

# Short requests, since a trace costs the same for any length.
_WORKLOAD = Workload(streams=16, requests=64, prompt_tokens=32, output_tokens=16)
_OFF, _TIMEOUT = "off", 600


@contextmanager
def _collector(received: Counter[str]) -> Iterator[int]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received[self.path] += len(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def _start(stack: ExitStack, flags: list[str], collector: int | None) -> Target:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OTEL_")}
    if collector:
        environment |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector}",
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
            "OTEL_BSP_SCHEDULE_DELAY": "500",  # so that a run pays for sending its own spans
        }
    with patch.dict(os.environ, environment, clear=True):
        _, url = stack.enter_context(launched(["--kv-memory", "128MiB", *flags]))
    return Target(url)


def _throughput(target: Target, seed: str) -> float:
    samples = succeeded(asyncio.run(run_load(target, _WORKLOAD, seed, _TIMEOUT)))
    return measure(samples)["output_tokens_per_second"] or 0


def _rounds(targets: dict[str, Target], count: int) -> Iterator[dict[str, float]]:
    """Each round runs the targets forwards and then backwards, so that drift cancels out."""
    for target in targets.values():
        _throughput(target, "warm")
    for number in range(count):
        names = list(targets)
        names = names[number % len(names) :] + names[: number % len(names)]
        speeds = dict.fromkeys(targets, 0.0)
        for half, order in enumerate((names, names[::-1])):
            for name in order:
                speeds[name] += _throughput(targets[name], f"{number}/{half}") / 2
        print({name: round(speed, 1) for name, speed in speeds.items()}, file=sys.stderr)
        yield speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    options, flags = parser.parse_known_args()
    received: Counter[str] = Counter()
    with ExitStack() as stack:
        ports = {
            _OFF: None,
            "on": stack.enter_context(_collector(received)),
            "unreachable": reserve_ports(1)[0],  # nothing listens there
        }
        targets = {name: _start(stack, flags, port) for name, port in ports.items()}
        rounds = list(_rounds(targets, options.rounds))
    if set(received) != {"/v1/traces", "/v1/metrics"}:
        sys.exit(f"The collector should have got traces and metrics, and got {dict(received)}.")
    figures = {"Output tokens/s, off": spread([each[_OFF] for each in rounds])}
    for name in ("on", "unreachable"):
        figures[f"{name} / off"] = spread([each[name] / each[_OFF] for each in rounds])
    for title, found in figures.items():
        print("{}: {median:.3f} ({min:.3f}-{max:.3f})".format(title, **found or {}))


if __name__ == "__main__":
    main()
