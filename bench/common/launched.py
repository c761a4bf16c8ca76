"""Starts a local cluster for the duration of a benchmark."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cluster.client import url_for
from cluster.hardware.machine import reserve_ports

_BATON = (str(Path(sys.executable).with_name("baton")),)


@contextmanager
def launched(
    arguments: list[str],
    program: Sequence[str] = _BATON,
    state: str | None = None,
    *,
    model: dict[str, Any] | None = None,  # an entry for a cluster file's `models`
    cluster: dict[str, Any] | None = None,  # other keys of that file
    speculate: bool = False,
) -> Iterator[tuple[int, str]]:
    """Runs `baton serve`, and yields its process id and URL once it is ready."""
    port = reserve_ports(1)[0]
    command = [*program, "serve", "--port", str(port)]
    command += ["--device", "cpu"]  # `arguments` may override this
    # A small model's greedy text soon repeats, which would flatter speculative decoding.
    command += [] if speculate else ["--draft-tokens", "0"]
    with tempfile.TemporaryDirectory() as scratch:  # separate from the user's keys and usage
        if model:
            (file := Path(scratch, "cluster.json")).write_text(
                json.dumps({"models": [model]} | (cluster or {}))
            )
            command += ["--config", str(file)]
        command += ["--state-dir", state or scratch, *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
            try:
                if not any(line.startswith("Ready") for line in launcher.stdout or ()):
                    sys.exit("The cluster did not start.")
                yield launcher.pid, url_for("127.0.0.1", port)
            finally:
                launcher.terminate()
