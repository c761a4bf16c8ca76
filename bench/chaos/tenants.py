"""A cluster with one decode worker and keys for two accounts, one of which misbehaves."""

import asyncio
import random
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.common.launched import launched
from bench.common.load import Target
from bench.common.workload import words
from cluster.client import Client
from cluster.hardware.machine import reserve_ports
from router.accounts.authenticator import POLL_SECONDS
from router.accounts.keys import create_key, id_of
from router.batch.revocation import revoke
from router.store.database import Database
from router.store.migrate import open_database

HOSTILE, OTHER = "hostile", "other"
DRAIN_SECONDS = 3


@dataclass
class Tenants:
    url: str
    grpc_port: int
    launcher: psutil.Process
    folder: Path  # its state directory

    def __post_init__(self) -> None:
        self.key = self.new_key(OTHER)
        self.admin = Client(self.url, self.new_key("admin", is_admin=True))
        time.sleep(2 * POLL_SECONDS)  # until the router has seen a key, the cluster is open
        self.model = self.admin.call("/v1/models")["data"][0]["id"]

    @property
    def has_exited(self) -> bool:
        return self.launcher.status() == psutil.STATUS_ZOMBIE

    def new_key(self, account: str, *, is_admin: bool = False) -> str:
        with self.database() as connection:
            return create_key(connection, account, time.time(), is_admin=is_admin)

    def revoke(self, key: str) -> None:
        with closing(self._open()) as database:
            revoke(database, str(id_of(key)))

    @contextmanager
    def database(self) -> Iterator[Any]:
        with closing(self._open()) as own, own.writing() as found:
            yield found

    def _open(self) -> Database:
        return open_database(str(self.folder / "baton.db"))

    def target(self, key: str = "") -> Target:
        return Target(self.url, "chat", self.model, key or self.key)

    def titled(self, pattern: str) -> list[psutil.Process]:
        """The cluster's processes whose command line matches."""
        found = self.launcher.children(recursive=True)
        lines = ((each, each.as_dict(["cmdline"])["cmdline"] or ()) for each in found)
        return [each for each, line in lines if re.search(pattern, " ".join(line))]

    @property
    def router(self) -> psutil.Process:
        return self.titled(":baton:router")[0]

    async def settle(self) -> None:
        """Waits until no request is open and the router rests, or a minute has passed."""
        router = self.router
        for _ in range(120):
            is_busy = await asyncio.to_thread(router.cpu_percent, 0.5) > 15
            if not (is_busy or self.admin.call("/admin/status")["requests"]):
                return


@contextmanager
def two_tenants(model: dict[str, Any], folder: Path, **cluster: Any) -> Iterator[Tenants]:
    """`model` has keys of a cluster file's model, and `cluster` of its top level."""
    (grpc_port,) = reserve_ports(1)
    flags = ["--grpc-port", str(grpc_port), "--drain-seconds", str(DRAIN_SECONDS)]
    entry = model | {"name": "subject", "groups": [{"role": "decode"}]}
    with launched(flags, state=str(folder), model=entry, cluster=cluster) as (pid, url):
        yield Tenants(url, grpc_port, psutil.Process(pid), folder)


def short_chat(seed: str, **fields: Any) -> dict[str, Any]:
    content = words(random.Random(seed), 64)
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields
