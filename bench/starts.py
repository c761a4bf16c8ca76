"""Starts and stops a cluster many times in a row: `python -m bench.starts MODEL --starts 50`.

A start counts once the cluster has answered a request. Exits with status 1 if any did not.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from baton.errors import SetupError
from bench.common.launched import launched
from cluster.client import Client
from cluster.processes import end_with_parent


def main(
    model: Annotated[str, typer.Argument(help="A small model. Its weights are not read.")],
    starts: Annotated[int, typer.Option(min=1)] = 50,
    load: Annotated[int, typer.Option(min=0, help="Busy processes to run meanwhile.")] = 0,
) -> None:
    times = []
    with _busy(load):
        for number in range(1, starts + 1):
            try:
                times.append(_start(model))
                print(f"Start {number}: {times[-1]:.1f} s", flush=True)
            except (SetupError, SystemExit) as error:  # the launcher has printed its own error
                print(f"Start {number} FAILED: {error}", flush=True)
    print(f"{starts - len(times)} of {starts} starts failed.")
    if times:
        print(f"Median {statistics.median(times):.1f} s ({min(times):.1f}-{max(times):.1f}).")
    sys.exit(len(times) < starts)


def _start(model: str) -> float:
    began = time.monotonic()
    with launched([model, "--random-weights", "--kv-memory", "64MiB"]) as (_, url):
        seconds = time.monotonic() - began
        Client(url).call("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
    return seconds


@contextmanager
def _busy(count: int) -> Iterator[None]:
    command = [sys.executable, "-c", "while True: pass"]
    with ExitStack() as stack:
        for _ in range(count):
            # Linux may divide the cores among sessions first, so each needs its own.
            process = subprocess.Popen(command, start_new_session=True, preexec_fn=end_with_parent)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


if __name__ == "__main__":
    typer.run(main)
