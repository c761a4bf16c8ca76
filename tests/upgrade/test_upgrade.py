"""Opens what release 0d9b204 stored. `record.py` wrote these files by running that release."""

import asyncio
import copy
import json
import pkgutil
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import psycopg
import pytest
from typer.testing import CliRunner

from baton.protocol import PROTOCOL_VERSION
from cluster.cli import app
from cluster.config import load_config
from cluster.launcher.settings import prepare_database, router_settings
from cluster.planning.planner import plan_cluster
from cluster.serve.rollout import RolloutState
from router.accounts.keys import id_of, revoke_key
from router.batch.controls import Changes, change_controls
from router.store.database import Database
from router.store.migrate import open_database
from tests.support.batches import Account, item, text_of
from tests.support.databases import query
from tests.support.http import eventually
from tests.support.rig import Rig
from tests.upgrade.record import PROMPT, USAGE

RELEASE = Path(__file__).with_name("0d9b204")
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
VALUES = json.loads((RELEASE / "values.json").read_text())


def only_keys_of(old, new):
    """Leaves out of `new` the keys that were added since `old` was written."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_keys_of(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_keys_of, old, new))
    return new


def assert_holds(new, old):
    assert only_keys_of(old, json.loads(msgspec.json.encode(new))) == old


@pytest.fixture
def config(tmp_path):
    return load_config(shutil.copytree(RELEASE, tmp_path / "copy") / "cluster.yaml")


def upgraded(config):
    settings = router_settings(config, "127.0.0.1")
    assert prepare_database(settings)
    groups = plan_cluster(config, [False], serving=True).groups
    return Rig(*groups, **msgspec.structs.asdict(settings) | {"webhooks": []})


@pytest.fixture(params=["sqlite", "postgresql"])
def old(config, request):
    """Points `config` at the release's database of each kind, and gives what that answered."""
    if request.param == "postgresql":
        config.database = request.getfixturevalue("postgres").empty()
        with psycopg.connect(config.database) as connection:
            connection.execute((RELEASE / "postgresql.sql").read_text())
    return ANSWERS[request.param]


async def test_keys_usage_and_a_waiting_batch_are_whole(config, old):
    async with upgraded(config) as rig:
        listed = CliRunner().invoke(
            app, ["keys", "list", "--json", "--database", rig.settings.database]
        )
        assert_holds(json.loads(listed.stdout), old["key_list"])
        live, revoked, admin = (
            Account(rig.http, "tiny", "acme", key) for key in old["keys"].values()
        )
        assert (await revoked.get("/batches")).status_code == 401
        assert (await rig.http.get(USAGE, headers=live.headers)).status_code == 403
        assert_holds((await rig.http.get(USAGE, headers=admin.headers)).json(), old["usage"])
        assert await live.results(old["ended"]) == old["results"]

        assert (await live.progress(old["waiting"]))["status"] == "queued"
        await rig.http.patch("/admin/queue", json={"paused": False}, headers=admin.headers)
        responses = (await live.results(old["waiting"]))["responses"]
        assert [each["external_reference"] for each in responses] == ["one", "twö"]
        assert list(map(text_of, responses)) == [
            text_of((await live.run(item(prompt))).json()) for prompt in ("one", "twö")
        ]


async def test_usage_by_key_is_whole(config, old):
    async with upgraded(config) as rig:
        admin, key = {"x-api-key": old["keys"]["admin"]}, id_of(old["keys"]["live"])
        for choice in ("group_by=key", f"key={key}"):
            report = (await rig.http.get(f"{USAGE}&{choice}", headers=admin)).json()
            assert report["usage"] == [line | {"key": key} for line in old["usage"]["usage"]]
            assert report["total"] == old["usage"]["total"]


@pytest.mark.parametrize("old", ["postgresql"], indirect=True)
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("SELECT id FROM batches", "SELECT result FROM items"),
        ("SELECT id FROM queue FOR UPDATE; UPDATE items SET body = body", "SELECT id FROM batches"),
        ("SELECT id FROM queue FOR UPDATE; SELECT id FROM batches", "SELECT id FROM keys"),
    ],
    ids=["poll", "ack", "submit"],
)
async def test_the_migration_does_not_deadlock_with_a_running_router(config, old, first, then):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    with psycopg.connect(config.database) as router:
        router.execute(first)
        migration = asyncio.create_task(asyncio.to_thread(open_database, config.database))
        await eventually(lambda: router.execute(waiting).fetchone())
        router.execute(then)
    (await migration).close()


async def test_a_batch_that_waited_under_a_revoked_key_never_runs(config, old):
    with closing(Database(config.database_location)) as database, database.writing() as connection:
        revoke_key(connection, id_of(old["keys"]["live"]), 1)  # all that the release did
        change_controls(connection, Changes(paused=False))
    async with upgraded(config) as rig:
        admin = {"x-api-key": old["keys"]["admin"]}
        waiting = f"SELECT status FROM batches WHERE id = '{old['waiting']}'"
        await eventually(lambda: query(rig.settings.database, waiting) == [("cancelled",)])
        assert (await rig.http.get(USAGE, headers=admin)).json()["total"] == old["usage"]["total"]


async def test_the_disk_tier_still_hits(config):
    async with upgraded(config) as rig:
        account = Account(rig.http, "tiny", "acme", ANSWERS["sqlite"]["keys"]["live"])
        usage = (await account.run(item(PROMPT))).json()["result"]["usage"]
        blocks = len(PROMPT) // 16
        assert usage["prompt_tokens_details"]["cached_tokens"] == 16 * blocks
        assert rig.decode.load().blocks_loaded == blocks


@pytest.mark.parametrize("name", VALUES["files"])
def test_a_cluster_file_gives_the_same_values(name):
    assert_holds(load_config(RELEASE / "files" / name), VALUES["files"][name])


def test_a_deploy_reads_where_the_release_left_a_running_cluster():
    position = msgspec.convert(VALUES["deploy"], RolloutState)
    held = copy.deepcopy(VALUES["deploy"])
    del held["launch"]["settings"]["launcher_key"]  # only `baton serve` had one, and saves no state
    assert_holds(position, held)
    assert position.launch.protocol != PROTOCOL_VERSION


@pytest.mark.parametrize(
    "name",
    [
        "cluster.hooks:prepare_worker",  # in each raylet's environment
        "cluster.hooks.node:prepare_worker",  # likewise, on nodes that were started later
        "cluster.processes:end_with_parent",  # in the HAProxy manager that Serve has pickled
        "cluster.builder:build",  # in a Serve config
    ],
)
def test_names_that_a_running_cluster_holds_can_still_be_imported(name):
    assert callable(pkgutil.resolve_name(name))
