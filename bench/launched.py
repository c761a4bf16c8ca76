"""A local cluster for the length of a benchmark."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.client import url_for
from cluster.machine import free_ports


@contextmanager
def launched(arguments: list[str]) -> Iterator[tuple[int, str]]:
    """Runs `baton serve`, and gives its process id and URL once it is ready."""
    port = free_ports(1)[0]
    command = [str(Path(sys.executable).with_name("baton")), "serve", "--port", str(port)]
    command += ["--device", "cpu"]  # what these benchmarks compare with; `arguments` may override
    with (
        tempfile.TemporaryDirectory() as state,  # apart from the user's keys and bills
        subprocess.Popen(
            [*command, "--state-dir", state, *arguments], stdout=subprocess.PIPE, text=True
        ) as launcher,
    ):
        try:
            if not any(line.startswith("Ready") for line in launcher.stdout or ()):
                sys.exit("The cluster did not start.")
            yield launcher.pid, url_for("127.0.0.1", port)
        finally:
            launcher.terminate()
