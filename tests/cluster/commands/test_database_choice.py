"""`baton keys` uses the database of the cluster that the user means, or refuses."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from baton.errors import SetupError
from cluster.cli import app
from cluster.hardware.machine import reserve_ports
from router.store.database import is_postgres
from tests.support.databases import fresh_sqlite, make_key, query
from tests.support.rig import Rig, group

CHOICE = "cluster.commands.database_choice"
COMMANDS = [("create",), ("list",), ("revoke", "0" * 12)]


@pytest.fixture
def nowhere():
    """A URL that refuses connections."""
    return f"http://127.0.0.1:{reserve_ports(1)[0]}"


@pytest.fixture(autouse=True)
def default(tmp_path, monkeypatch, nowhere):
    """The default database of a user whose home is new, and who has no cluster."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr(f"{CHOICE}.DEFAULT_URL", nowhere)
    monkeypatch.setattr("cluster.commands.admin.target.POLL_SECONDS", 0)
    return tmp_path / ".local/state/baton/baton.db"


@pytest.fixture
def serve(tmp_path):
    """Starts a process with the command line of a `baton serve`."""
    (tmp_path / "baton").write_text("print(flush=True); input()")
    with ExitStack() as stack:

        def start(*flags, **options):
            command = [sys.executable, tmp_path / "baton", "serve", "model", *flags]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(
                subprocess.Popen(command, cwd=tmp_path, **pipes, **options)
            )
            stack.callback(process.kill)
            process.stdout.readline()

        yield start


async def keys(*arguments, url=None):
    options = {"env": {"BATON_URL": url}, "catch_exceptions": False}
    given = ["keys", *map(str, arguments)]
    result = await asyncio.to_thread(CliRunner().invoke, app, given, **options)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def accounts(location):
    return [row[0] for row in query(str(location), "SELECT account FROM keys ORDER BY created")]


def deployed(home, **file):
    (home / ".baton").mkdir(exist_ok=True)
    (home / ".baton/cluster.yaml").write_text(json.dumps({"models": [{"source": "a/b"}]} | file))


async def test_with_a_url_only_that_clusters_database_is_used(
    tiny, location, default, tmp_path, serve, monkeypatch
):
    make_key(location, "lost")
    is_file = not is_postgres(location)
    copy = shutil.copy(location, tmp_path / "copy.db") if is_file else fresh_sqlite()
    async with Rig(group(tiny, "decode"), database=location) as rig:
        url, before = f"http://127.0.0.1:{rig.port}", accounts(copy)
        for command in COMMANDS:
            with pytest.raises(SetupError, match=f"{url}, and does not use .*--database"):
                await keys(*command, "--database", copy, url=url)
            with pytest.raises(SetupError, match=r"key is missing.*--database"):
                await keys(*command, url=url)
        with monkeypatch.context() as patch, pytest.raises(SetupError, match="is running at"):
            patch.setattr(f"{CHOICE}.DEFAULT_URL", url)
            await keys("create")
        assert (default.exists(), accounts(copy)) == (False, before)

        if is_file:
            (alias := tmp_path / "link.db").symlink_to(location)
        else:
            alias = f"{location}?connect_timeout=9"
        key = await keys("create", "named", "--admin", "--database", alias, url=url)
        await keys("create", "asked", "--api-key", key, url=url)
        serve("--state-dir", "other")
        serve("--database", location)
        await keys("create", "found", url=url)
        assert not default.exists()
        assert accounts(location) == ["lost", "named", "asked", "found"]

        assert (await rig.http.get("/admin/database")).status_code == 401
        guess = await rig.http.get("/admin/database?fingerprint=0")
        assert guess.json() == {"fingerprint": None}
        told = await rig.http.get("/admin/database", headers={"x-api-key": key})
        assert len(bytes.fromhex(told.json()["fingerprint"])) == 16


async def test_two_databases_of_one_server_are_told_apart(tiny, postgres):
    async with Rig(group(tiny, "decode"), database=postgres.fresh()) as rig:
        url = f"127.0.0.1:{rig.port}"
        with pytest.raises(SetupError, match="does not use"):
            await keys("create", "--database", postgres.empty(), url=url)
        with pytest.raises(SetupError, match='"absent" does not exist'):
            await keys("create", "--database", postgres.url("absent"), url=url)
        listen = {"port": rig.port}
        deployed(Path.home(), database=postgres.empty(), listen=listen)
        with pytest.raises(SetupError, match="is running at"):
            await keys("create")
        deployed(Path.home(), database=rig.settings.database, listen=listen)
        await keys("create", "plain")
        await rig.service.authenticator.refresh()  # which the command here does not wait for
        await keys("create", "with_url", url=url)
        assert accounts(rig.settings.database) == ["plain", "with_url"]


async def test_a_first_key_needs_no_running_cluster(default, nowhere, tmp_path):
    with pytest.raises(SetupError, match="No Baton cluster answers"):
        await keys("create", url=nowhere)
    assert not default.exists()
    await keys("create", "named", "--state-dir", tmp_path, url=nowhere)
    await keys("create", "plain")
    assert (accounts(tmp_path / "baton.db"), accounts(default)) == (["named"], ["plain"])


async def test_a_head_whose_cluster_is_down_uses_the_deployed_files_database(
    default, nowhere, tmp_path
):
    deployed(tmp_path, database="own.db", listen={"port": int(nowhere.rpartition(":")[2])})
    await keys("create", "acme")
    assert (default.exists(), accounts(tmp_path / ".baton/own.db")) == (False, ["acme"])


async def test_forgetting_a_running_clusters_flags_is_refused(default, serve, tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("models: [{source: a/b}]")
    serve(
        "--config", "cluster.yaml", "--state-dir=state", "--database", "postgres://u:hunter2@db/x"
    )
    for flags in ((), ("--config", file), ("--state-dir", tmp_path / "state")):
        for command in COMMANDS:
            with pytest.raises(SetupError, match=r"uses postgresql://db/x\. .*--database"):
                await keys(*command, *flags)
    with pytest.raises(SetupError, match="uses postgresql://db/x"):
        CliRunner().invoke(app, ["usage"], catch_exceptions=False)
    assert not default.exists()

    await keys("create", "second", "--state-dir", tmp_path / "second")
    serve()
    await keys("create", "third")
    assert (accounts(tmp_path / "second/baton.db"), accounts(default)) == (["second"], ["third"])
