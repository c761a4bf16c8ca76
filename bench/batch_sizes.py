"""What the largest files and batches cost a router: `python -m bench.batch_sizes [URL]`.

The URL is of an empty PostgreSQL database; without it, it uses SQLite. This process is the router,
and another is its client. There are no workers, so results are made up and acked directly.
"""

import asyncio
import json
import random
import re
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from sqlalchemy import Connection

from baton.specs import GroupSpec
from bench.common.workload import words
from cluster.config import DEFAULT_MODEL, Model
from cluster.planning.models import resolve_model
from router.api.app import build_app
from router.batch.acks import Ack, settle
from router.batch.claims import Claim, claim
from router.batch.leftovers import are_any_due, sweep
from router.service import Service
from router.settings import Settings
from router.store.migrate import open_database

_SIZES = {"kv_blocks": 0, "threads": 1, "step_tokens": 1, "max_running": 1, "max_queued": 1}


def _write_requests(path: Path, field: str, count: int, size: int) -> None:
    text, is_list = words(random.Random(0), 20_000), field == "params"
    with path.open("w") as file:
        file.write('{"requests": [' * is_list)
        for number in range(count):
            content = text[number % 50_000 :][: size // count - 110]
            body = {"max_tokens": 99, "messages": [{"role": "user", "content": content}]}
            file.write("," * bool(is_list and number))
            file.write(json.dumps({"custom_id": f"r{number}", field: body}) + "\n")
        file.write("]}" * is_list)


def _call(method: str, url: str, given: Any) -> Any:
    """Sends a file or JSON. Returns a JSON reply, and drops any other."""
    sent: dict[str, Any] = {"json": given}
    if isinstance(given, Path):
        file = given.open("rb")
        form = {"files": {"file": file}, "data": {"purpose": "batch"}}
        sent = form if url.endswith("files") else {"content": file}
    with httpx.stream(method, url, timeout=None, trust_env=False, **sent) as reply:
        if reply.raise_for_status().headers["content-type"] == "application/json":
            return json.loads(reply.read())
        return sum(map(len, reply.iter_raw()))


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _resident(name: str) -> float:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


class _Router:
    def __init__(self, location: str, client: ProcessPoolExecutor) -> None:
        open_database(location).close()
        model = resolve_model(Model(source=DEFAULT_MODEL))
        sizes: Any = _SIZES | {"replicas": 0, "transfer_timeout": 1}
        groups = [GroupSpec(name="d", role="decode", model=model, **sizes)]
        no_directory: Any = None  # only background tasks use it
        self.service = Service(groups, no_directory, Settings(database=location))
        self.listener, self._client = socket.create_server(("127.0.0.1", 0)), client
        self._writes: list[tuple[float, float]] = []
        writing = self.service.database.writing

        @contextmanager
        def timed(*, durable: bool = True) -> Iterator[Connection]:
            cpu, began = time.thread_time(), time.monotonic()
            with writing(durable=durable) as connection:
                yield connection
            self._writes.append((time.thread_time() - cpu, time.monotonic() - began))

        self.service.database.writing = timed  # type: ignore[method-assign]

    @asynccontextmanager
    async def row(self, title: str) -> AsyncIterator[None]:
        _reset_peak()
        self._writes, resident, cpu = [(0, 0)], _resident("VmRSS"), time.process_time()
        yield
        longest = " | ".join(f"{1000 * max(own):.0f}" for own in zip(*self._writes, strict=True))
        used = f"{_resident('VmHWM') - resident:.0f} | {time.process_time() - cpu:.1f}"
        print(f"| {title} | {used} | {longest} |", flush=True)

    async def call(self, title: str, method: str, path: str, given: Any = None) -> Any:
        """Includes deleting the rows that the call has left."""
        url, queue = (
            f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1{path}",
            self.service.queue,
        )
        async with self.row(title):
            reply = await asyncio.wrap_future(self._client.submit(_call, method, url, given))
            while await queue.read(are_any_due, time.time()):
                await queue.write(sweep, durable=False)
        return reply

    async def finish_items(self) -> None:
        queue, result = self.service.queue, json.dumps({"text": "x" * 2000}).encode()
        wanted = Claim("", self.service.models[0].spec.name, "default", 256, None, lambda _: True)
        while tasks := await queue.write(claim, wanted, queue.settings.queue, durable=False):
            acks = [Ack(task.id, result) for task in tasks]
            await queue.write(settle, acks, queue.settings, durable=False)


async def _measure(router: _Router, path: Path) -> None:
    print("| Step | More RSS, MiB | CPU, s | Longest write: CPU, ms | In all, ms |")
    _write_requests(path, "body", 100_000, 512_000_000)
    file = f"/files/{(await router.call('Upload 512 MB', 'POST', '/files', path))['id']}"
    await router.call("Download it", "GET", f"{file}/content")
    await router.call("Delete it", "DELETE", file)

    _write_requests(path, "body", 50_000, 200_000_000)
    body = {"endpoint": "/v1/chat/completions"}
    body["input_file_id"] = (await router.call("Upload 200 MB", "POST", "/files", path))["id"]
    batch = await router.call("Make a batch of its 50,000 requests", "POST", "/batches", body)
    async with router.row("Claim and ack them, 256 at a time"):
        await router.finish_items()
    batch = await router.call("Retrieve the batch", "GET", f"/batches/{batch['id']}")
    await router.call(
        "Download 110 MB of output", "GET", f"/files/{batch['output_file_id']}/content"
    )

    _write_requests(path, "params", 100_000, 256_000_000)
    title, batches = "Make a message batch of 100,000 requests and 256 MB", "/messages/batches"
    batch = f"{batches}/{(await router.call(title, 'POST', batches, path))['id']}"
    await router.call("Cancel it", "POST", f"{batch}/cancel")
    await router.call("Download its results", "GET", f"{batch}/results")
    await router.call("Delete it", "DELETE", batch)


async def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as client,
    ):
        router = _Router(sys.argv[1] if sys.argv[1:] else f"{folder}/baton.db", client)
        config = uvicorn.Config(build_app(router.service), log_config=None, lifespan="off")
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([router.listener]))
        with closing(router.service.database):
            await _measure(router, Path(folder, "requests"))
            server.should_exit = True
            await serving


if __name__ == "__main__":
    asyncio.run(main())
