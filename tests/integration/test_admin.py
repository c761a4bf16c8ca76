"""Keys, accounts and the audit log over HTTP, with two routers."""

import asyncio
import logging
import time
from collections import defaultdict
from decimal import Decimal
from types import SimpleNamespace

import grpc
import pytest
from msgspec.structs import replace

from baton.specs import Price
from baton.v1 import batches_pb2, batches_pb2_grpc, inference_pb2, inference_pb2_grpc
from router.api.app import OPERATIONS
from router.settings import Limits
from tests.support.batches import Account, item
from tests.support.databases import make_key, query
from tests.support.grpc import connected
from tests.support.http import eventually
from tests.support.rig import Rig, group, paused


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Admin:
    def __init__(self, http, key=None):
        self.http, self.key = http, key

    async def __call__(self, method, path, body=None, status=200):
        headers = bearer(self.key) if self.key else {}
        reply = await self.http.request(method, f"/admin/{path}", json=body, headers=headers)
        assert reply.status_code == status, reply.text
        return reply.json()

    async def account(self, name, **fields):
        made = await self("POST", "keys", {"account": name} | fields)
        return Account(self.http, "tiny", name, made["key"])


@pytest.fixture
async def two(tiny, location):
    """An admin at one router, and a second router."""
    model = replace(tiny, price=Price(input=Decimal(1000), output=Decimal(0)))
    key = make_key(location, "ops", name="Ops", is_admin=True)
    limits = Limits(tokens_per_minute=9000)
    async with Rig(group(model, "decode"), database=location, limits=limits) as rig:
        other, other_http = await rig.start_router()
        yield SimpleNamespace(rig=rig, admin=Admin(rig.http, key), other=other, http=other_http)


def stop_polling(service, monkeypatch):
    """Leaves the router with the keys that it has, as between two polls."""

    async def keep():
        pass

    monkeypatch.setattr(service.authenticator, "refresh", keep)


async def test_a_keys_limits_and_budget_are_set_changed_and_audited(two, location, caplog):
    admin, budget = two.admin, {"amount": 0.01, "period": "day"}
    order = {"account": "acme", "name": "<b>CI</b> é", "expires_at": "2999-01-31", "budget": budget}
    with caplog.at_level(logging.DEBUG):
        reply = await admin.http.post("/admin/keys", json=order, headers=bearer(admin.key))
    made = reply.json()
    secret, path = made.pop("key"), f"keys/{made['id']}"
    assert reply.headers["cache-control"] == "no-store"
    assert (made["status"], made["expires_at"]) == ("active", "2999-01-31T00:00:00.000Z")
    assert await admin("GET", path) == made
    assert await admin("GET", "keys?account=acme") == {"keys": [made]}

    here, there = (Account(http, "tiny", "acme", secret) for http in (admin.http, two.http))
    assert (await there.run(item("x" * 10))).status_code == 200
    assert (await admin("GET", path))["budget"]["spent"] == "0.01"
    assert "budget" in (await here.run(item("x"))).text
    changed = await admin("PATCH", path, {"budget": None, "requests_per_minute": 1})
    assert changed == made | {"budget": None, "requests_per_minute": 1}
    assert [(await here.run(item("x"))).status_code for _ in "12"] == [200, 429]
    await admin("PATCH", path, {"requests_per_minute": 1})  # no change, so no record

    page = await admin("GET", "audit?limit=1")
    (last,) = page["changes"]
    rest = await admin("GET", f"audit?before={last['id']}&account=acme")
    (first,) = rest["changes"]
    assert (page["has_more"], rest["has_more"]) == (True, False)
    assert (first["action"], first["before"], first["after"]) == (
        "key.create",
        None,
        last["before"],
    )
    assert (last["action"], last["key_id"]) == ("key.change", made["id"])
    assert last["actor"] == f"key {admin.key.split('_')[1]} (Ops)"
    assert last["before"]["budget"] == {"amount": "0.01", "period": "day"}
    assert last["after"] == last["before"] | {"budget": None, "requests_per_minute": 1}
    assert (await admin("GET", "audit?account=ops"))["changes"] == []
    assert "/admin/keys" in caplog.text
    assert secret[-48:] not in caplog.text + repr(query(location, "SELECT * FROM audit"))


async def test_an_accounts_limits_come_before_the_files_and_reach_the_other_router(two):
    admin, quotas = two.admin, two.other.authenticator.quotas
    changes = {"tokens_per_minute": 0, "budget": {"amount": "0", "period": "month"}}
    changed = await admin("PATCH", "accounts/acme", changes)
    assert changed["effective"] == {"requests_per_minute": 0, "tokens_per_minute": 0}
    await eventually(lambda: quotas.of_account("acme").budget)
    acme = await admin.account("acme")
    assert (await acme.run(item("x"))).status_code == 429
    cleared = await admin("PATCH", "accounts/acme", dict.fromkeys(changes))
    assert (await acme.run(item("x"))).status_code == 200
    assert (cleared["effective"]["tokens_per_minute"], cleared["active_keys"]) == (9000, 1)
    assert (await admin("GET", "accounts"))["accounts"] == [
        cleared,
        await admin("GET", "accounts/ops"),
    ]
    last = (await admin("GET", "audit"))["changes"][0]
    assert (last["action"], last["account"]) == ("account.change", "acme")
    assert last["before"] == changes | {"requests_per_minute": None}


async def test_bad_input_is_refused_by_name_and_changes_nothing(two):
    admin, own = two.admin, two.admin.key.split("_")[1]
    for body, named in [
        ({"request_per_minute": 5}, "`request_per_minute`"),
        ({"tokens_per_minute": -1}, "`tokens_per_minute`"),
        ({"budget": {"amount": "5", "period": "week"}}, "`budget.period`"),
        ({"budget": {"amount": "NaN", "period": "day"}}, "`amount`"),
        ({"budget": {"amount": "5", "period": "day", "hard": True}}, "`hard`"),
        ({"expires_at": "2020-01-01"}, "in the past"),
        ({"name": "a\0b"}, "`name`"),
        ({"name": f"copy of {admin.key}"}, "holds an API key"),
    ]:
        for method, path in (("POST", "keys"), ("PATCH", f"keys/{own}")):
            assert named in (await admin(method, path, body, 400))["error"]["message"]
    await admin("POST", "keys", {"account": "a b"}, 400)
    await admin("PATCH", f"keys/{own}", {"admin": False}, 400)
    await admin("PATCH", "accounts/acme", {"budgets": None}, 400)
    await admin("PATCH", "accounts/a%00b", {}, 400)
    await admin("GET", f"audit?before={10**30}", status=400)
    for name in ("0" * 12, "%00", admin.key):
        assert admin.key not in repr(await admin("DELETE", f"keys/{name}", status=404))
    assert len((await admin("GET", "keys"))["keys"]) == 1
    assert (await admin("GET", "audit"))["changes"] == []


async def test_revoking_ends_calls_on_every_router_and_cancels_batches(two):
    admin, rig = two.admin, two.rig
    acme = await admin.account("acme")
    await admin("PATCH", "queue", {"paused": True})
    first, second = [await acme.submit([item("x")]) for _ in "12"]
    await admin("POST", f"batches/{first}/cancel")
    with paused(rig.decode):
        calls = [rig.post("x", http=http, headers=acme.headers) for http in (rig.http, two.http)]
        await eventually(lambda: rig.service.fleet.generations and two.other.fleet.generations)
        revoked = await admin("DELETE", f"keys/{acme.key_id}")
        assert (await acme.get("/batches")).status_code == 401
        assert (await admin("GET", f"batches/{second}"))["status"] == "cancelled"
        assert [(await call).status_code for call in calls] == [401, 401]
    assert (revoked["status"], revoked["cancelled_batches"]) == ("revoked", 1)
    assert await admin("DELETE", f"keys/{acme.key_id}") == revoked | {"cancelled_batches": 0}
    await admin("PATCH", f"keys/{acme.key_id}", {"name": "x"}, 400)
    revoke, cancel, pause, _ = (await admin("GET", "audit"))["changes"]
    assert (revoke["action"], revoke["after"]["revoked_at"]) == (
        "key.revoke",
        revoked["revoked_at"],
    )
    assert (cancel["account"], cancel["after"]) == ("acme", {"batch": first, "status": "cancelled"})
    assert (pause["before"]["paused"], pause["after"]["paused"]) == (False, True)


async def test_a_revoked_admin_changes_nothing_at_a_router_that_has_not_heard(two, monkeypatch):
    admin, stale = two.admin, Admin(two.http, two.admin.key)
    acme, own = await admin.account("acme"), admin.key.split("_")[1]
    await admin("PATCH", "queue", {"paused": True})
    batch = await acme.submit([item("x")])
    stop_polling(two.other, monkeypatch)
    await admin("DELETE", f"keys/{own}")  # a key that revokes itself is told that it worked
    for method, path in [
        ("POST", "keys"),
        ("PATCH", f"keys/{acme.key_id}"),
        ("DELETE", f"keys/{acme.key_id}"),
        ("PATCH", "accounts/acme"),
        ("PATCH", "queue"),
        ("POST", f"batches/{batch}/cancel"),
    ]:
        await stale(method, path, {}, 401)
    assert (await stale("GET", "audit"))["changes"][0]["key_id"] == own


async def test_of_two_admins_who_revoke_each_other_one_is_left(two):
    other = Admin(two.http, (await two.admin("POST", "keys", {"admin": True}))["key"])
    calls = [
        one.http.delete(f"/admin/keys/{target.key.split('_')[1]}", headers=bearer(one.key))
        for one, target in ((two.admin, other), (other, two.admin))
    ]
    assert sorted(reply.status_code for reply in await asyncio.gather(*calls)) == [200, 401]


async def test_a_first_key_closes_the_cluster_and_its_expiry_does_not_open_it(
    tiny, location, monkeypatch
):
    async with Rig(group(tiny, "decode"), database=location, is_open=True) as rig:
        other, other_http = await rig.start_router()
        await Admin(rig.http)("PATCH", "queue", {"paused": True})
        with monkeypatch.context() as patch:
            stop_polling(other, patch)
            expires = time.time() + 3600
            made = await Admin(rig.http)("POST", "keys", {"admin": True, "expires_at": expires})
            await Admin(rig.http)("GET", "keys", status=401)
            await Admin(other_http)("POST", "keys", {"admin": True}, 401)
        admin = Admin(other_http, made["key"])
        await admin("PATCH", "accounts/default", {"requests_per_minute": 9})
        actors = [each["actor"] for each in (await admin("GET", "audit"))["changes"]]
        assert actors == [f"key {made['id']}", "anonymous", "anonymous"]

        own = Account(rig.http, key=made["key"])
        batch = await own.submit([item("x")])
        with paused(rig.decode):
            running = rig.post("x", headers=own.headers)
            await eventually(lambda: rig.service.fleet.generations)
            monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
            assert "expired on" in (await admin("GET", "keys", status=401))["error"]["message"]
            await Admin(other_http)("GET", "keys", status=401)
            admin.key = make_key(location, "ops", is_admin=True)
            await rig.service.authenticator.refresh()
        assert (await running).status_code == 200
        await admin("PATCH", "queue", {"paused": False})
        done = "SELECT id, status FROM batches"
        await eventually(lambda: query(location, done) == [(batch, "succeeded")])
        assert (await admin("GET", f"keys/{made['id']}"))["status"] == "expired"
        await admin("PATCH", f"keys/{made['id']}", {"expires_at": None})
        assert (await other_http.get("/account", headers=own.headers)).status_code == 200


async def test_a_read_only_key_watches_the_cluster_and_can_do_nothing_else(tiny):
    async with Rig(group(tiny, "decode")) as rig, connected(rig) as channel:
        made = await Admin(rig.http)("POST", "keys", {"read_only": True, "admin": True})
        assert (made["read_only"], made["admin"]) == (True, False)
        headers, names = bearer(made["key"]), defaultdict(lambda: "default", key_id=made["id"])
        allowed = set()
        for each in OPERATIONS:
            path = each.path.replace(":path}", "}").format_map(names)
            reply = await rig.http.request(each.method, path, headers=headers)
            if reply.status_code == 403:
                assert "read-only" in reply.text
            elif each.access != "public":
                assert reply.status_code == (404 if "{request_id}" in each.path else 200), path
                allowed.add(f"{each.method} {each.path}")
        names = "keys keys/{key_id} accounts accounts/{name} audit usage queue status placements"
        watched = [f"/admin/{name}" for name in [*names.split(), "batches", "batches/{request_id}"]]
        assert allowed == {f"GET {path}" for path in [*watched, "/metrics", "/account"]}

        metadata = list(headers.items())
        chat = inference_pb2_grpc.InferenceStub(channel).Chat
        listing = batches_pb2_grpc.BatchesStub(channel).List
        for call in (
            chat(inference_pb2.ChatRequest(), metadata=metadata),
            listing(batches_pb2.ListBatchesRequest(), metadata=metadata),
        ):
            assert await call.code() == grpc.StatusCode.PERMISSION_DENIED
