"""A database that is down, or whose disk is full."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest

from router.settings import Limits
from router.store.migrate import open_database
from tests.support.batches import Account, item
from tests.support.databases import Postgres
from tests.support.http import eventually
from tests.support.needs import need
from tests.support.rig import Rig, group, paused


@contextmanager
def small_disk(folder, size):
    sudo = ["sudo", "-n"] if os.geteuid() and os.environ.get("CI") else []
    command = [*sudo, "mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    need(not subprocess.run(command, capture_output=True).returncode, "mounting needs root")
    try:
        yield
    finally:
        subprocess.run([*sudo, "umount", "--lazy", folder], check=True)


@contextmanager
def filled(folder):
    with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    try:
        yield
    finally:
        (folder / "filler").unlink()


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


async def survives(tiny, location, outage, complaint):
    limits = Limits(requests_per_minute=3)
    async with Rig(group(tiny, "decode"), database=location, limits=limits) as rig:
        me = Account.new(rig, "acme")
        await rig.service.authenticator.refresh()
        with paused(rig.decode):
            batch = await me.submit([item("before")])
            await eventually(lambda: rig.service.fleet.generations)
            outage.__enter__()
        try:
            refused = await me.offer([item(os.urandom(1 << 20).hex())])
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
            assert complaint in refused.text
            statuses = [(await me.run(item("during"))).status_code for _ in range(4)]
            assert statuses == [200, 200, 200, 429]
        finally:
            outage.__exit__(None, None, None)
        assert (await me.results(batch))["responses"][0]["success"]
        assert (await me.responses([item("after")]))[0]["success"]
        assert (await me.total())["requests"] == 5
        assert len((await me.get("/batches")).json()["result"]) == 2


async def test_with_postgres_down_submits_get_503_and_known_keys_go_on(tiny, postgres):
    await survives(tiny, postgres.fresh(), stopped(postgres), "database is unavailable")


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_with_a_full_disk_submits_get_503_and_known_keys_go_on(tiny, tmp_path, kind):
    if kind == "sqlite":
        with small_disk(tmp_path, "4m"):
            open_database(location := str(tmp_path / "baton.db")).close()
            await survives(tiny, location, filled(tmp_path), "has a full disk")
    else:
        server = Postgres()
        with small_disk(server.folder, "128m"), server:
            await survives(tiny, server.fresh(), filled(server.folder), "has a full disk")
        server.folder.rmdir()
