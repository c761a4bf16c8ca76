"""Files, OpenAI's batches and Anthropic's message batches, through their own clients."""

import asyncio
import itertools
import json
import random
import time
from contextlib import suppress
from decimal import Decimal
from functools import partial
from urllib.parse import quote

import anthropic
import openai
import pytest
from msgspec.structs import replace
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from baton.specs import Price
from baton.v1 import batches_pb2 as pb
from baton.v1.batches_pb2_grpc import BatchesStub
from router.accounts.keys import id_of
from router.batch.files import CHUNK_BYTES
from router.batch.leftovers import sweep
from router.batch.retention import expire
from router.batch.revocation import revoke
from router.settings import QueueSettings
from router.store.database import Unavailable
from tests.support.batches import Account, Receiver, text_of
from tests.support.databases import make_key, query
from tests.support.grpc import connected
from tests.support.http import eventually
from tests.support.rig import Rig, group
from tests.support.scripted import kimi_says
from tests.support.sdk_batches import CHAT, Sdks, chat, jsonl, requests

NOT_FOUND = openai.NotFoundError, anthropic.NotFoundError


@pytest.fixture(autouse=True)
def prompt_sweeps(monkeypatch):
    monkeypatch.setattr("router.batch.retention._SWEEP_SECONDS", 0.05)


@pytest.fixture
async def rig(tiny, location):
    async with Rig(group(tiny, "decode"), database=location) as rig:
        yield rig


def counts(rig, *tables):
    with rig.service.database.reading() as connection:
        return {t: connection.exec_driver_sql(f"SELECT count(*) FROM {t}").scalar() for t in tables}


def are_empty(rig, *tables):
    return not any(counts(rig, *tables).values())


async def pause(rig):
    assert (await rig.http.patch("/admin/queue", json={"paused": True})).is_success


async def test_files_are_stored_paged_and_deleted(rig):
    data, name = random.Random(0).randbytes(2 * CHUNK_BYTES + 7), "né; 'x'=<b>.bin"
    async with Sdks.of(rig) as sdks:
        large = await sdks.upload(data, name, "user_data")
        assert (large.bytes, large.filename, large.expires_at) == (len(data), name, None)
        reply = (await sdks.files.content(large.id)).response
        assert reply.content == data
        assert reply.headers["content-disposition"].endswith("''" + quote(name, safe=""))
        usual = await sdks.upload(data[:CHUNK_BYTES])
        brief = await sdks.upload(b"x", expires_after={"anchor": "created_at", "seconds": 3600})
        assert [f.expires_at - f.created_at for f in (usual, brief)] == [30 * 86_400, 3600]
        assert (await sdks.files.content(usual.id)).content == data[:CHUNK_BYTES]
        assert [f async for f in sdks.files.list(limit=1, order="asc")] == [large, usual, brief]
        assert [f async for f in sdks.files.list(purpose="batch")] == [brief, usual]

        async for file in sdks.files.list(limit=1):  # each page follows a file that is gone
            assert (await sdks.files.delete(file.id)).deleted
        with pytest.raises(openai.NotFoundError):
            await sdks.files.content(large.id)
    await eventually(lambda: are_empty(rig, "files", "chunks", "leftovers"))


async def test_an_openai_batch_answers_as_its_routes_do(rig):
    async with Sdks.of(rig, prefix="/client/v4/accounts/default/ai") as sdks:
        bodies = [chat("b"), chat(temperature=9), chat("a", stream=True), chat("x" * 5000)]
        file = await sdks.upload(jsonl(bodies))
        batch = await sdks.create(file, metadata={"job": "a\0é"})
        await sdks.files.delete(file.id)
        batch = await sdks.ended(batch)
        assert (batch.status, batch.metadata, batch.model) == ("completed", {"job": "a\0é"}, "tiny")
        assert batch.request_counts.to_dict() == {"total": 4, "completed": 2, "failed": 2}
        good, bad = await sdks.lines(batch.output_file_id), await sdks.lines(batch.error_file_id)
        assert [line["custom_id"] for line in good + bad] == ["r0", "r2", "r1", "r3"]
        replies = [ChatCompletion.model_validate(line["response"]["body"]) for line in good]
        assert batch.usage.total_tokens == sum(reply.usage.total_tokens for reply in replies)
        for line in good + bad:
            body = bodies[int(line["custom_id"][1:])] | {"stream": False}
            direct, response = await rig.http.post(CHAT, json=body), line["response"]
            assert response["status_code"] == direct.status_code
            part = "choices" if direct.is_success else "error"
            assert response["body"][part] == direct.json()[part]

        prompts = [{"prompt": "Hi", "max_tokens": 2, "echo": True}, {"prompt": ["a", "b"]}]
        texts = await sdks.create(jsonl(prompts, "/v1/completions"), "/v1/completions")
        inputs = [{"input": "Hi"}, {"input": "x" * 5000}, {"previous_response_id": "resp_1"}]
        inputs = jsonl([each | {"max_output_tokens": 16} for each in inputs], "/v1/responses")
        responses = await sdks.ended(await sdks.create(inputs, "/v1/responses"))
        texts = await sdks.ended(texts)
        [line] = await sdks.lines(texts.output_file_id)
        assert Completion.model_validate(line["response"]["body"]).choices[0].text.startswith("Hi")
        [line] = await sdks.lines(responses.output_file_id)
        assert Response.model_validate(line["response"]["body"]).usage.output_tokens
        failed = await sdks.lines(texts.error_file_id) + await sdks.lines(responses.error_file_id)
        fields = [line["response"]["body"]["error"]["param"] for line in failed]
        assert fields == ["prompt", "input", "previous_response_id"]
        assert [each async for each in sdks.batches.list(limit=2)] == [responses, texts, batch]

        async for each in sdks.files.list():
            await sdks.files.delete(each.id)
    await eventually(lambda: are_empty(rig, "items", "files", "leftovers"))


async def test_a_message_batch_answers_as_its_route_does(rig):
    async with Sdks.of(rig, prefix="/client/v4/accounts/default/ai") as sdks:
        bodies = [chat('a"]}\\'), chat(messages=[]), chat("x" * 5000), chat(model="other")]
        batch = await sdks.messages.create(requests=requests(bodies))
        assert (batch.request_counts.processing, batch.results_url) == (4, None)
        lines = await sdks.results(batch)
        assert [line.custom_id for line in lines] == ["r0", "r1", "r2", "r3"]
        good, *bad = (line.result.to_dict() for line in lines)
        first, *others = [(await rig.http.post("/v1/messages", json=b)).json() for b in bodies]
        assert good["message"]["content"] == first["content"]
        assert bad == [{"type": "errored", "error": error} for error in others]
        counts = (await sdks.messages.retrieve(batch.id)).request_counts
        assert (counts.processing, counts.succeeded, counts.errored) == (0, 1, 3)

        await pause(rig)
        later = [await sdks.messages.create(requests=requests([chat()])) for _ in range(3)]
        before = sdks.messages.list(before_id=batch.id, limit=2)
        assert [each async for each in before] == [later[1], later[0], later[2]]
        with pytest.raises(anthropic.BadRequestError, match="Cancel it first"):
            await sdks.messages.delete(later[0].id)
        for each in later:
            assert (await sdks.messages.cancel(each.id)).request_counts.canceled == 1
        assert [line.result.type for line in await sdks.results(later[0])] == ["canceled"]
        async for each in sdks.messages.list(limit=1):
            assert (await sdks.messages.delete(each.id)).id == each.id
    await eventually(lambda: are_empty(rig, "batches", "items", "tasks", "backlogs", "leftovers"))


async def test_arguments_with_line_breaks_stay_on_their_results_line(scripted):
    scripted.say(kimi_says("", ("f", '{\n"a": 1\n}'), reasoning="Hm."))
    body = chat(max_tokens=200, tools=[{"name": "f", "input_schema": {"type": "object"}}])
    async with Sdks.of(scripted) as sdks:
        [line] = await sdks.results(await sdks.messages.create(requests=requests([body])))
    assert line.result.message.content[-1].input == {"a": 1}


async def test_no_reader_of_lines_finds_a_line_break_within_a_result(scripted):
    text = "a\u2028b\u2029c\x85d"
    scripted.say(kimi_says(text, reasoning="Hm."))
    async with Sdks.of(scripted) as sdks:
        bodies = {text: chat(max_tokens=200), f"{text}!": chat(response_format={"type": text})}
        lines = (json.dumps({"custom_id": name, "body": body}) for name, body in bodies.items())
        batch = await sdks.ended(await sdks.create("\n".join(lines).encode()))
        files = batch.output_file_id, batch.error_file_id
        [good], [bad] = [[*(await sdks.files.content(name)).iter_lines()] for name in files]
    assert json.loads(good)["response"]["body"]["choices"][0]["message"]["content"] == text
    assert [json.loads(line)["custom_id"] for line in (good, bad)] == list(bodies)


async def test_the_other_routes_and_webhooks_see_these_batches(tiny):
    with Receiver() as receiver:
        async with Rig(group(tiny, "decode"), webhooks=[receiver.webhook]) as rig:
            async with Sdks.of(rig) as sdks:
                batch = await sdks.ended(await sdks.create(jsonl([chat(), {}])))
                [line] = await sdks.lines(batch.output_file_id)
                with pytest.raises(anthropic.NotFoundError):
                    await sdks.messages.retrieve(batch.id)
            good, bad = (await Account(rig.http).results(batch.id))["responses"]
            assert text_of(good) == line["response"]["body"]["choices"][0]["message"]["content"]
            assert (bad["external_reference"], bad["error"]["code"]) == ("r1", 5006)
            [listed] = (await rig.http.get("/admin/batches")).json()["batches"]
            assert (listed["request_id"], listed["model"]) == (batch.id, "tiny")
            async with connected(rig) as channel:
                stream = BatchesStub(channel).Results(pb.BatchResultsRequest(request_id=batch.id))
                first, _ = [result async for result in stream]
                assert json.loads(first.json) == good["result"]
            await eventually(lambda: sorted(receiver.kinds(batch.id)) == ["queued", "succeeded"])


async def test_no_account_can_tell_that_anothers_file_or_batch_exists(rig):
    keys = [make_key(rig.settings.database, name, is_admin=name == "b") for name in "ab"]
    await rig.service.authenticator.refresh()
    async with Sdks.of(rig, keys[0]) as owner, Sdks.of(rig, keys[1]) as other:
        file = await owner.upload(jsonl([chat()]))
        message = await owner.messages.create(requests=requests([chat()]))
        batch = await owner.ended(await owner.create(file))
        files, batches, messages = other.files, other.batches, other.messages
        for name, calls in [
            (file.id, [files.retrieve, files.content, files.delete]),
            (batch.output_file_id, [files.retrieve, files.content, files.delete]),
            (batch.id, [batches.retrieve, batches.cancel]),
            (message.id, [messages.retrieve, messages.cancel, messages.delete, messages.results]),
            (file, [other.create]),
        ]:
            for call in calls:
                with pytest.raises(NOT_FOUND, match="There is no"):
                    await call(name)
        assert not any([(await each.list()).data for each in (files, batches, messages)])
        assert len((await owner.files.list()).data) == 2


async def test_a_retry_gets_only_a_batch_whose_reply_was_never_sent(rig):
    await pause(rig)
    queue, retry = rig.service.queue, {"x-stainless-retry-count": "1"}
    write = queue.write

    async def times_out_after_committing(*arguments, durable=True, **options):
        result = await write(*arguments, durable=durable, **options)
        if durable:
            queue.write = write
            raise Unavailable("it did not answer")
        return result

    async with Sdks.of(rig) as sdks:
        file, bodies = await sdks.upload(jsonl([chat()])), requests([chat()])
        for api, create in (
            (sdks.batches, lambda **headers: sdks.create(file, extra_headers=headers)),
            (sdks.messages, lambda **h: sdks.messages.create(requests=bodies, extra_headers=h)),
        ):
            queue.write = times_out_after_committing
            with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
                await create()
            [unanswered] = (await api.list()).data
            keyed = await create(**{"idempotency-key": unanswered.id})
            second = await create()
            assert (await create(**retry)).id == unanswered.id
            third = await create(**retry)  # as if its first try had met a router that was stopping
            assert len({unanswered.id, keyed.id, second.id, third.id}) == 4
    await eventually(lambda: are_empty(rig, "leftovers"))
    assert set(counts(rig, "batches", "items", "tasks").values()) == {8}


async def test_a_repeated_key_gets_its_batch_even_if_that_fills_the_queue(tiny):
    async with Rig(group(tiny, "decode"), queue=QueueSettings(max_queued_items=1)) as rig:
        await pause(rig)
        async with Sdks.of(rig) as sdks:
            create = partial(sdks.create, extra_headers={"idempotency-key": "k"})
            assert await create(jsonl([chat()])) == await create(jsonl([chat()]))
            with pytest.raises(openai.UnprocessableEntityError):
                await create(jsonl([chat("other")]))
            with pytest.raises(openai.RateLimitError):
                await sdks.create(jsonl([chat()]))
        await eventually(lambda: are_empty(rig, "leftovers"))
        assert set(counts(rig, "batches", "items", "tasks").values()) == {1}


async def test_bad_input_is_refused_with_its_place_and_leaves_nothing(tiny):
    queue = QueueSettings(max_batch_items=9, max_file_size=4000, max_stored_size=5000)
    groups = group(tiny, "decode"), group(replace(tiny, name="two"), "decode", name="two")
    async with Rig(*groups, queue=queue) as rig, Sdks.of(rig) as sdks:
        lines = [
            (b'{"custom_id": "a", "body": {"model": "tiny"}}', None),
            (b"", None),
            (b'{"custom_id": "a", "body": {"model": "tiny"}}', "duplicate_custom_id"),
            (b'{"custom_id": "b", "body": {},}', "invalid_json_line"),
            (b'{"custom_id": "c", "body": {"x": "\xe9"}}', "invalid_json_line"),
            (b'{"body": {}}', "missing_required_parameter"),
            (b'{"custom_id": "d", "body": "{}"}', "invalid_value"),
            (b'{"custom_id": "e", "url": "/v1/completions", "body": {}}', "mismatched_endpoint"),
            (b'{"custom_id": "f", "method": "GET", "body": {}}', "invalid_method"),
            (b'{"custom_id": "g", "body": {"model": "two"}}', "mismatched_model"),
            (b'{"custom_id": "h", "body": {"model": "gpt"}}', "model_not_found"),
        ]
        batch = await sdks.create(b"\r\n".join(text for text, _ in lines))
        assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
        expected = [(number, code) for number, (_, code) in enumerate(lines, 1) if code]
        assert [(error.line, error.code) for error in batch.errors.data] == expected
        assert (await sdks.create(b"\n \n")).errors.data[0].code == "empty_file"

        good = json.dumps(requests([chat(model="tiny")])[0])
        for body, status, complaint in [
            (f'{{"requests": [{good}, {good}]}}', 400, "requests[1]: The `custom_id`"),
            (f'{{"requests": [{good}, 1]}}', 400, "requests[1]"),
            (f'{{"requests": [{good}]', 400, "not valid JSON"),
            (f'{{"requests": [{good[:-1]}', 400, "does not end"),
            (f'{{"requests": [], "other": [{good}]}}', 400, "one list"),
            ('{"requests": []}', 400, "at least one"),
            (f" [{good}]", 400, '{"requests": [...]}'),
            (json.dumps({"requests": requests([{"model": "x"}])}), 404, "No such `model`"),
            (json.dumps({"requests": requests([{"model": "tiny"}] * 10)}), 413, "9 requests"),
            (" " * 4001, 413, "4,000 bytes"),
        ]:
            reply = await rig.http.post("/v1/messages/batches", content=body)
            assert reply.status_code == status and complaint in reply.json()["error"]["message"]

        kept = await sdks.upload(b"x" * 4000)
        for data, options, complaint in [
            (b"x" * 4001, {}, "4,000 bytes"),
            (b"x" * 1000, {}, "Delete some files"),
            (b"", {}, "it is empty"),
            (b"x", {"purpose": "batch_output"}, "`purpose`"),
            (b"x", {"expires_after": {"anchor": "created_at", "seconds": 1}}, "expires_after"),
        ]:
            with pytest.raises(openai.APIStatusError, match=complaint):
                await sdks.upload(data, **options)
        await sdks.files.delete(kept.id)
        await sdks.upload(b"x" * 1000)
        cut = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nabc'
        form = {"content-type": "multipart/form-data; boundary=b"}
        assert "last boundary" in (await rig.http.post("/v1/files", content=cut, headers=form)).text
        await eventually(lambda: are_empty(rig, "items", "tasks", "backlogs", "leftovers"))
        assert counts(rig, "chunks") == {"chunks": 3}


async def test_a_router_that_dies_between_any_two_transactions_shows_all_or_nothing(rig):
    await pause(rig)
    queue, bodies = rig.service.queue, [chat("x" * 600_000)] * 2
    write, tables = queue.write, ("files", "chunks", "batches", "items", "tasks", "backlogs")

    async def mortal(job, *arguments, account=None, **options):
        if account and next(lives, None) is None:
            raise Unavailable("the router is dead")
        return await write(job, *arguments, account=account, **options)

    async with Sdks.of(rig) as sdks:
        file = await sdks.upload(jsonl(bodies))
        queue.write = mortal
        for create in (
            lambda: sdks.upload(jsonl(bodies)),
            lambda: sdks.create(file),
            lambda: sdks.messages.create(requests=requests(bodies)),
        ):
            before, has_staged = counts(rig, *tables), False
            for transactions in itertools.count():
                lives = iter(range(transactions))
                with suppress(openai.InternalServerError, anthropic.InternalServerError):
                    await create()
                    break
                left = counts(rig, *tables)
                assert all(left[table] == before[table] for table in ("files", "batches"))
                has_staged |= left != before
                await rig.service.database.write(sweep, time.time() + 601)
                assert counts(rig, *tables) == before and are_empty(rig, "leftovers")
            assert has_staged and counts(rig, *tables) != before


async def test_files_expire_and_revoking_a_key_cancels_its_batches(rig):
    location, settings = rig.settings.database, rig.settings
    await pause(rig)
    revoked, kept = (make_key(location, "acme") for _ in range(2))
    await rig.service.authenticator.refresh()
    async with Sdks.of(rig, revoked) as first, Sdks.of(rig, kept) as sdks:
        brief = {"anchor": "created_at", "seconds": 3600}
        batch = await first.create(jsonl([chat()]), output_expires_after=brief)
        await asyncio.to_thread(revoke, rig.service.database, id_of(revoked))
        batch = await sdks.batches.retrieve(batch.id)
        assert (batch.status, batch.output_file_id) == ("cancelled", None)
        [line] = await sdks.lines(batch.error_file_id)
        assert (line["response"], line["error"]["code"]) == (None, "batch_cancelled")
        for seconds, purposes in [(3601, ["batch"]), (30 * 86_400, [])]:
            await rig.service.database.write(expire, settings, time.time() + seconds)
            assert [file.purpose async for file in sdks.files.list()] == purposes
    await eventually(lambda: are_empty(rig, "chunks", "items", "tasks", "leftovers"))
    assert query(location, "SELECT size FROM stored_bytes") == [(0,)]


async def test_a_spent_budget_fails_items_and_new_batches_but_not_a_repeat(tiny):
    price = Price(input=Decimal(0), output=Decimal(1_000_000))
    async with Rig(group(replace(tiny, price=price), "decode")) as rig:
        budget, keyed = {"budget": {"amount": "1", "period": "day"}}, {"idempotency-key": "k"}
        assert (await rig.http.patch("/admin/accounts/default", json=budget)).is_success
        await rig.service.authenticator.refresh()
        async with Sdks.of(rig) as sdks:
            await pause(rig)
            first = await sdks.create(jsonl([chat()]), extra_headers=keyed)
            message = await sdks.messages.create(requests=requests([chat()]))
            assert (await rig.http.post(CHAT, json=chat())).is_success
            await rig.http.patch("/admin/queue", json={"paused": False})
            first = await sdks.ended(first)
            [line], [result] = await sdks.lines(first.error_file_id), await sdks.results(message)
            direct = (await rig.http.post(CHAT, json=chat())).json()["error"]
            assert (line["response"]["status_code"], line["response"]["body"]["error"]) == (
                429,
                direct,
            )
            direct = (await rig.http.post("/v1/messages", json=chat())).json()
            assert result.result.error.to_dict() == direct
            assert await sdks.create(jsonl([chat()]), extra_headers=keyed) == first
            with pytest.raises(openai.RateLimitError) as refusal:
                await sdks.create(jsonl([chat()]))
            assert refusal.value.code == "insufficient_quota"
            with pytest.raises(anthropic.RateLimitError, match="budget"):
                await sdks.messages.create(requests=requests([chat()]))
        assert (await Account(rig.http).offer([chat()])).status_code == 429
