"""`baton keys`, `usage` and `batch`, against a cluster in this process."""

import asyncio
import json
from decimal import Decimal

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from baton.errors import SetupError
from baton.specs import Price
from cluster.cli import app
from cluster.client import Client, Retry, TryAgain
from router.accounts.keys import id_of
from router.settings import QueueSettings
from tests.support.batches import item
from tests.support.rig import Rig, group


@pytest.fixture
async def baton(tiny, location):
    model = replace(tiny, name="@cf/test/tiny", price=Price(input=Decimal(1), output=Decimal(2)))
    queue = QueueSettings(max_batch_items=2)
    async with Rig(group(model, "decode"), database=location, queue=queue) as rig:
        env = {"BATON_DATABASE": location, "BATON_URL": f"127.0.0.1:{rig.port}"}

        async def run(*arguments, key=None, status=0):
            given = list(map(str, arguments))
            options = {"env": env | {"BATON_API_KEY": key}, "catch_exceptions": False}
            result = await asyncio.to_thread(CliRunner().invoke, app, given, **options)
            assert result.exit_code == status, result.output
            run.notes = result.stderr
            return result.stdout

        run.url = env["BATON_URL"]
        yield run


async def test_keys_are_made_listed_and_revoked(baton):
    key = (await baton("keys", "create", "acme", "--name", "[bold]CI")).strip()
    with pytest.raises(SetupError, match="API key is missing"):
        await baton("status")
    with pytest.raises(SetupError, match="needs an admin key"):
        await baton("status", key=key)
    admin = await baton("keys", "create", "ops", "--admin")
    assert "decode-0" in await baton("status", key=admin)
    table = await baton("keys", "list")
    assert "[bold]CI" in table and key[-48:] not in table
    (listed,) = json.loads(await baton("keys", "list", "acme", "--json"))
    await baton("keys", "revoke", listed["id"])
    with pytest.raises(SetupError, match="unknown or revoked"):
        await baton("batch", "list", key=key)
    for arguments, complaint in [(("revoke", "x"), "no such key"), (("create", "=1"), "name")]:
        with pytest.raises(SetupError, match=complaint):
            await baton("keys", *arguments)


async def test_a_file_is_run_resumed_and_billed(baton, tmp_path):
    key = await baton("keys", "create", "acme")
    file, output = tmp_path / "scan.jsonl", tmp_path / "scan.results.jsonl"
    bodies = [item("x" * 10, external_reference=f"r{n}") for n in range(4)]
    file.write_text("\n".join(map(json.dumps, [*bodies, {}])))
    submit = "batch", "submit", file, "--idempotency-key", "nächtlich"
    batches = (await baton(*submit, "--no-wait", key=key)).split()
    await baton(*submit, key=key)
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(line["id"], line.get("external_reference"), line["success"]) for line in lines] == [
        *((n, f"r{n}", True) for n in range(4)),
        (4, None, False),
    ]
    assert await baton("batch", "results", *batches, key=key) == output.read_text()
    await baton("batch", "results", batches[2], key=key, status=1)
    with pytest.raises(SetupError, match="exists"):
        await baton("batch", "submit", file, key=key)
    listed = json.loads(await baton("batch", "list", "--json", key=key))
    assert [each["request_id"] for each in listed] == batches[::-1]

    report = json.loads(await baton("usage", "--json"))
    assert (report["total"]["requests"], report["total"]["cost"]) == (4, "0.000072")
    assert json.loads(await baton("usage", "--json", "--url", baton.url, key=key)) == report
    assert "acme,'@cf/test/tiny,4,40,0,16,0.0,0.000072,0" in await baton("usage", "--format", "csv")
    assert (await baton("usage", "--account", "other")).split()[-2:] == ["0", "0"]
    with pytest.raises(SetupError, match="some for: @cf/test/tiny"):
        await baton("usage", "--model", "tiny")


async def test_a_file_is_answered_in_the_shape_that_it_came_in(baton, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    requests = [
        {"custom_id": "bad", "method": "POST", "url": "/v1/chat/completions", "body": {}},
        {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "message", "params": chat},
        item("x"),
    ]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    submit = "batch", "submit", file, "--idempotency-key", "again"
    batches = (await baton(*submit, "--no-wait")).split()
    text = await baton(*submit, "--output", "-")
    bad, good, message, own = map(json.loads, text.splitlines())
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("bad", 400)
    assert (good["custom_id"], good["response"]["body"]["object"]) == ("chat", "chat.completion")
    assert (message["custom_id"], message["result"]["type"]) == ("message", "succeeded")
    assert (own["id"], own["success"]) == (3, True)
    assert "The first error is in result 1: Invalid `messages`" in baton.notes
    assert await baton("batch", "results", *batches) == text
    with pytest.raises(SetupError, match="No such `model`: 'other'"):
        await baton("batch", "submit", file, "--model", "other", "--no-wait")


async def test_a_spent_budget_stops_a_submit_instead_of_making_it_wait(
    baton, tmp_path, monkeypatch
):
    monkeypatch.setattr("cluster.commands.batch.client._RETRY", Retry(max_tries=2))
    budget = {"budget": {"amount": "0", "period": "day"}}
    client = Client(baton.url)
    await asyncio.to_thread(client.call, "/admin/accounts/default", budget, "PATCH")
    (file := tmp_path / "one.jsonl").write_text(json.dumps(item("x")))
    with pytest.raises(SetupError, match="of its budget") as refusal:
        await baton("batch", "submit", file)
    assert not isinstance(refusal.value, TryAgain)


async def test_an_admin_lists_and_cancels_any_batch_and_revoking_cancels_the_rest(baton, tmp_path):
    acme = await baton("keys", "create", "acme")
    admin = await baton("keys", "create", "ops", "--admin")
    (file := tmp_path / "one.jsonl").write_text(json.dumps(item("x")))
    await baton("batch", "queue", "--pause", key=admin)
    submit = "batch", "submit", file, "--no-wait"
    first, second, own = [(await baton(*submit, key=key)).strip() for key in (acme, acme, admin)]

    async def statuses(*flags, key=admin):
        listed = json.loads(await baton("batch", "list", "--json", *flags, key=key))
        return {each["request_id"]: each["status"] for each in listed}

    assert list(await statuses("--account", "acme")) == list(await statuses(key=acme))
    with pytest.raises(SetupError, match="needs an admin key"):
        await statuses("--account", "ops", key=acme)
    with pytest.raises(SetupError, match="no batch"):
        await baton("batch", "cancel", own, key=acme)
    row = (await baton("batch", "cancel", first, key=admin)).splitlines()[1].split()
    assert (row[:3], row[5]) == ([first, "acme", id_of(acme.strip())], "cancelled")
    assert "queued" in await baton("batch", "status", second, key=admin)
    await baton("keys", "revoke", acme)
    assert await statuses() == {first: "cancelled", second: "cancelled", own: "queued"}


async def test_the_queue_is_paused_and_a_batch_cancelled(baton, tmp_path):
    (file := tmp_path / "one.jsonl").write_text(json.dumps(item("x")))
    assert "Paused" in await baton("batch", "queue", "--pause", "--items-per-second", 5)
    batch = (await baton("batch", "submit", file, "--no-wait")).strip()
    assert "queued" in await baton("batch", "status", batch)
    assert "cancelled" in (await baton("batch", "cancel", batch)).splitlines()[1]
    state = json.loads(await baton("batch", "queue", "--resume", "--reset", "--json"))
    assert (state["paused"], state["items_per_second"], state["backlogs"]) == (False, 0, [])
