"""A local cluster for the length of a benchmark."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cluster.client import url_for
from cluster.hardware.machine import free_ports

_BATON = (str(Path(sys.executable).with_name("baton")),)


@contextmanager
def launched(
    arguments: list[str],
    program: Sequence[str] = _BATON,
    state: str | None = None,
    *,
    guesses: bool = False,
) -> Iterator[tuple[int, str]]:
    """Runs `baton serve`, and gives its process id and URL once it is ready."""
    port = free_ports(1)[0]
    command = [*program, "serve", "--port", str(port)]
    command += ["--device", "cpu"]  # what these benchmarks compare with; `arguments` may override
    # Greedy text from a small model soon repeats itself, and guessing it would flatter a figure.
    command += [] if guesses else ["--draft-tokens", "0"]
    with (
        tempfile.TemporaryDirectory() as scratch,  # apart from the user's keys and bills
        subprocess.Popen(
            [*command, "--state-dir", state or scratch, *arguments],
            stdout=subprocess.PIPE,
            text=True,
        ) as launcher,
    ):
        try:
            if not any(line.startswith("Ready") for line in launcher.stdout or ()):
                sys.exit("The cluster did not start.")
            yield launcher.pid, url_for("127.0.0.1", port)
        finally:
            launcher.terminate()
