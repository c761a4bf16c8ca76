"""`baton keys`, `accounts` and `audit`, over HTTP and on the database."""

import asyncio
import json
import platform
import time
from datetime import datetime

import pytest
from typer.testing import CliRunner

from baton.errors import SetupError
from cluster.cli import app
from router.accounts.keys import id_of
from router.settings import Limits
from tests.support.batches import Account, item
from tests.support.databases import fresh_sqlite, make_key, query
from tests.support.rig import Rig, group


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("cluster.commands.admin.target.POLL_SECONDS", 0)


async def baton(*arguments):
    given = list(map(str, arguments))
    result = await asyncio.to_thread(CliRunner().invoke, app, given, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


async def test_the_commands_do_the_same_over_http_and_on_the_database(tiny, location, tmp_path):
    limits = {"tokens_per_minute": 9000}
    settings = {"models": [{"source": "a/b"}], "database": location, "limits": limits}
    (file := tmp_path / "cluster.yaml").write_text(json.dumps(settings))
    local = "--config", file
    admin = (await baton("keys", "create", "ops", "--admin", *local)).stdout.strip()
    async with Rig(group(tiny, "decode"), database=location, limits=Limits(**limits)) as rig:
        url = "--url", f"127.0.0.1:{rig.port}", "--api-key"
        await baton("batch", "queue", "--pause", *url, admin)
        for name, way in (("local", local), ("remote", (*url, admin))):
            quota = "--budget", "$1,000.50/Month", "--tokens-per-minute", "60,000"
            key = (await baton("keys", "create", name, "--expires", "30d", *quota, *way)).stdout
            (made,) = json.loads((await baton("keys", "list", name, "--json", *way)).stdout)
            left = datetime.fromisoformat(made["expires_at"]).timestamp() - time.time()
            assert (round(left / 86_400), made["budget"]["amount"]) == (30, "1000.5")
            changes = "--expires", "never", "--budget", "none", "--name", "[bold]CI", "--json"
            changed = json.loads((await baton("keys", "change", key, *changes, *way)).stdout)
            assert changed == made | {"expires_at": None, "budget": None, "name": "[bold]CI"}
            await baton("accounts", "change", name, "--budget", "5/day", *way)
            batch = await Account(rig.http, "tiny", name, key.strip()).submit([item("x")])
            assert "cancelled: 1." in (await baton("keys", "revoke", made["id"], *way)).stderr
            assert (batch, "cancelled") in query(location, "SELECT id, status FROM batches")
            with pytest.raises(SetupError, match=r"^Invalid `expires_at`: 2020.* is in the past"):
                await baton("keys", "create", "--expires", "2020-01-01", *way)

        watcher = (await baton("keys", "create", "--read-only", *url, admin)).stdout
        for command, expected in [
            (("keys", "list"), "read-only"),
            (("accounts", "list"), "9,000 (default)"),
            (("audit",), "budget: 1000.5/month -> null"),
            (("usage",), "Total"),
        ]:
            for form in (("--json",), ()):
                shown = (await baton(*command, *form, *local)).stdout
                assert (await baton(*command, *form, *url, watcher)).stdout == shown
            assert expected in shown
        with pytest.raises(SetupError, match="read-only"):
            await baton("keys", "create", *url, watcher)
        with pytest.raises(SetupError, match="API key expired on"):
            await baton("audit", *url, make_key(location, "old", is_admin=True, expires=1))

        assert "no admin key" in (await baton("keys", "revoke", admin, *url, admin)).stderr
    for name, actor in (("local", f" on {platform.node()}"), ("remote", f"key {id_of(admin)}")):
        page = await baton("audit", "--account", name, "--limit", 3, "--json", *local)
        changes = json.loads(page.stdout)
        assert [c["action"] for c in changes] == ["key.revoke", "account.change", "key.change"]
        assert all(change["actor"].endswith(actor) for change in changes)
        assert f"--before {changes[-1]['id']}" in page.stderr


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--budget", text) for text in ("50", "50/week", "1,5/day", "/month", "9" * 40 + "/day")),
        *(("--tokens-per-minute", text) for text in ("", "1.5", "-1", "none", "9" * 5000)),
    ],
    ids=lambda text: text[:20],
)
async def test_a_mistyped_limit_makes_no_key(flag, value):
    location = fresh_sqlite()
    with pytest.raises(SetupError, match=flag):
        await baton("keys", "create", f"{flag}={value}", "--database", location)
    assert query(location, "SELECT * FROM keys") == []


async def test_a_change_that_a_redirect_turns_into_a_read_is_not_reported_as_made(tiny):
    async with Rig(group(tiny, "decode")) as rig:

        async def redirect(reader, writer):
            await reader.readuntil(b"}")  # the end of the body
            target = f"http://127.0.0.1:{rig.port}/admin/accounts/acme"
            writer.write(f"HTTP/1.1 302 Found\r\nlocation: {target}\r\n\r\n".encode())
            writer.close()

        async with await asyncio.start_server(redirect, "127.0.0.1") as proxy:
            url = "--url", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", "--api-key", "any"
            with pytest.raises(SetupError, match="redirects to"):
                await baton("accounts", "change", "acme", "--tokens-per-minute", 5, *url)
