"""Routers are SIGKILLed while files and batches are being written."""

import asyncio
import random
import secrets
from contextlib import closing, suppress

import anthropic
import openai
import pytest
import yaml

from router.store.migrate import open_database
from tests.e2e.test_kills import kill
from tests.support.databases import make_key
from tests.support.http import eventually
from tests.support.sdk_batches import Sdks, chat, jsonl, requests
from tests.support.server import Server

BODIES = [chat(str(number), padding="x" * 900_000) for number in range(4)]
FILE, IDS = jsonl(BODIES), [f"r{number}" for number in range(4)]
OUTAGES = (
    *(openai.APIConnectionError, openai.InternalServerError),
    *(anthropic.APIConnectionError, anthropic.InternalServerError),
)


async def repeat(create, stop):
    """Repeats each call until it is acknowledged, as a careful client does."""
    accepted = []
    while not stop.is_set():
        made = None
        while not made:
            await asyncio.sleep(0.3)
            with suppress(*OUTAGES):
                made = await create({"idempotency-key": f"{id(accepted)}/{len(accepted)}"})
        accepted.append(made)
    return accepted


@pytest.mark.slow
async def test_what_was_acknowledged_is_whole_and_the_rest_is_swept(
    tiny_folder, tmp_path, location
):
    print("seed", seed := secrets.token_hex(4))
    rng, stop, key = random.Random(seed), asyncio.Event(), make_key(location, "acme")
    groups = [{"role": "decode", "kv_memory": "16MiB"}]
    config = {
        "models": [{"source": str(tiny_folder), "name": "tiny", "groups": groups}],
        **{"database": location, "queue": {"lease_seconds": 2, "max_tries": 20}},
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))

    def number(sql):
        with database.reading() as connection:
            return connection.exec_driver_sql(sql).scalar()

    def unfinished():
        return number("SELECT count(*) FROM leftovers WHERE due > 0 AND size > 0")

    with (
        closing(open_database(location)) as database,
        Server(tmp_path, "--config", "cluster.yaml") as server,
    ):
        async with Sdks(server.url, key) as sdks:
            file = await sdks.upload(FILE)
            creates = (
                lambda headers: sdks.upload(FILE),
                lambda headers: sdks.create(file, extra_headers=headers),
                lambda h: sdks.messages.create(requests=requests(BODIES), extra_headers=h),
            )
            clients = asyncio.gather(*(repeat(create, stop) for create in creates))
            kills = cut = 0
            while kills < 2 or not cut:
                done = number("SELECT count(*) FROM batches") + 2
                await eventually(lambda n=done: number("SELECT count(*) FROM batches") >= n, 120)
                routers = server.routers()
                await asyncio.sleep(rng.uniform(0, 0.5))
                await eventually(lambda n=cut: unfinished() > n)
                kill(routers)
                kills, cut = kills + 1, unfinished()
            stop.set()
            files, batches, messages = await asyncio.wait_for(clients, 120)
            await eventually(lambda: not number("SELECT count(*) FROM backlogs"), 120)

            listed = [each async for each in sdks.files.list(purpose="batch")]
            assert all(each in listed for each in files)
            for each in listed:
                assert (await sdks.files.content(each.id)).content == FILE
            for batch in batches:
                lines = await sdks.lines((await sdks.ended(batch)).output_file_id)
                assert [line["custom_id"] for line in lines] == IDS
            for batch in messages:
                results = [(line.custom_id, line.result.type) for line in await sdks.results(batch)]
                assert results == [(name, "succeeded") for name in IDS]
        with database.writing() as connection:  # as if ten minutes had passed
            connection.exec_driver_sql("UPDATE leftovers SET due = due - 600 WHERE due > 0")
        await eventually(lambda: not number("SELECT count(*) FROM leftovers"))
        count = len(batches) + len(messages)
        assert number("SELECT count(*) FROM batches") == count
        assert number("SELECT count(*) FROM items") == count * len(IDS)
        assert number("SELECT sum(requests) FROM daily_usage") == count * len(IDS)
        assert number("SELECT count(*) FROM tasks") == 0
        assert number("SELECT sum(length(data)) FROM chunks") == len(listed) * len(FILE)
