"""A batch item is stored as the client's raw bytes, so later releases must still parse them."""

from router.batch.submissions import Item, Submission
from router.request import Caller
from tests.support.batches import Account, text_of
from tests.support.scripted import NAME

# As the first release stored them. The gRPC one is "Hi", with thinking off and a regex format.
GRPC = bytes.fromhex("1208080212040a024869320a1a085b612d7a5d7b327d38004809a2010178c00101")
HTTP = b'{"prompt": "Hi", "reasoning_effort": null, "structured_outputs": {"choice": ["ok"]}}'


async def test_items_that_the_first_release_stored_still_run(scripted):
    scripted.say("okay")
    responses = {}
    for api, body in (("http", HTTP), ("grpc", GRPC)):
        stored = Submission(Caller(), NAME, api, [Item(body, None, b"")], None)
        batch = await scripted.service.queue.submit(stored)
        (responses[api],) = (await Account(scripted.http, NAME).results(batch.id))["responses"]
    assert text_of(responses["http"]) == "ok"
    assert responses["grpc"]["result"]["choices"][0]["message"]["content"] == [{"text": "ok"}]
