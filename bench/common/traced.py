"""Starts a local cluster whose workers write their events to files.

`python -m bench.common.traced serve ...` is `baton serve` with that change.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import json

from bench.common.launched import launched
from bench.common.tracing import Event, tracing

_MODULE = "bench.common.traced"
_open = ExitStack()  # for as long as a worker's process lives


class Traced(NamedTuple):
    url: str
    folder: Path

    def events(self) -> list[Event]:
        """All events so far. Call it while the workers are idle."""
        decoder = json.Decoder(Event)
        files = sorted(self.folder.glob("*.trace"))
        return [event for file in files for event in decoder.decode_lines(file.read_bytes())]


@contextmanager
def traced(model: dict[str, Any]) -> Iterator[Traced]:
    """`model` is an entry for a cluster file's `models`, whose workers must have one rank each."""
    with (
        tempfile.TemporaryDirectory() as state,
        launched([], (sys.executable, "-m", _MODULE), state, model=model) as (_, url),
    ):
        yield Traced(url, Path(state))


def _trace_into(folder: Path) -> None:
    file = _open.enter_context((folder / f"{os.getpid()}.trace").open("wb", buffering=0))

    def record(event: Event) -> None:
        file.write(json.encode(event) + b"\n")

    _open.enter_context(tracing(record))


def _with_tracing(deployment: Any, folder: Path) -> Any:
    from ray import serve

    start = deployment.func_or_class.__init__

    async def start_traced(self: object, *arguments: object) -> None:
        _trace_into(folder)
        await start(self, *arguments)

    changed = type(deployment.name, (deployment.func_or_class,), {"__init__": start_traced})
    return serve.deployment(changed)


def run_head() -> None:
    from cluster.launcher import head, node
    from cluster.serve import application

    start_node, deployments = node.start_node, application._DEPLOYMENTS

    def start(launch: Any) -> None:
        start_node(launch)
        for role, deployment in deployments.items():
            deployments[role] = _with_tracing(deployment, Path(launch.log).parent)

    node.start_node = start
    head.main()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from cluster import cli
        from cluster.launcher import local

        local._HEAD_MODULE = _MODULE
        cli.main()
    else:
        # Ray would send the functions of `__main__` by value, and `_open` with them.
        from bench.common import traced as by_name

        by_name.run_head()
