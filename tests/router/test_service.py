import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from baton.messages import Peer, WorkerInfo
from baton.models.layout import Layout
from baton.specs import SamplingOptions
from router.api.http.parsing import parse
from router.api.openai import bodies
from router.placement.view import WorkerView
from router.telemetry.record import Record
from tests.router.fixtures import service
from tests.support.images import image_part, noise, user


def join(router, name):
    info = WorkerInfo(
        peer=Peer(name, "", ""), model="tiny", group="decode", role="decode", pid=7,
        shard_pids=[8, 9], kernels="", fingerprint=b"f", block_bytes=1, blocks_total=1000,
        max_running=8, step_tokens=128, mixed_prefill_tokens=64,
        compatibility_hash=router.models[0].spec.compatibility_hash,
    )  # fmt: skip
    router.fleet.workers[name] = WorkerView(info)


async def submitted(spec, *messages, **fields):
    """What a decode worker would be sent."""
    router = service(spec)
    join(router, "d")
    sent = []

    def accept(submit):
        sent.append(submit)
        router.fleet.dispatcher.requests[submit.request].accepted = True

    router.fleet._links["d"] = SimpleNamespace(send=accept)
    body = parse(json.dumps({"messages": messages} | fields).encode(), bodies.ChatBody)
    await router.model(None).start(body.request(), Record(protocol="http"))
    return sent[0]


async def test_hashes_differ_from_the_block_where_different_images_begin(byte_spec):
    first, again, other = [
        await submitted(byte_spec, user("x" * 40, image_part(noise(224, 224, seed))))
        for seed in (0, 0, 1)
    ]
    assert (first.tokens, first.hashes) == (other.tokens, again.hashes)
    shared = first.images[0].start // 16
    assert first.hashes[:shared] == other.hashes[:shared] != []
    assert len(first.hashes) > shared
    assert not set(first.hashes[shared:]) & set(other.hashes)


@pytest.mark.parametrize(
    ("instant", "fields", "temperature"),
    [
        (SamplingOptions(temperature=0.6), {}, 0.9),
        (SamplingOptions(temperature=0.6), {"thinking": {"type": "disabled"}}, 0.6),
        (SamplingOptions(temperature=0.6), {"thinking": {"type": "disabled"}, "temperature": 0}, 0),
        (None, {"thinking": {"type": "disabled"}}, 0.9),
    ],
)
async def test_instant_mode_has_its_own_defaults(byte_spec, instant, fields, temperature):
    spec = replace(byte_spec, defaults=SamplingOptions(temperature=0.9), instant_defaults=instant)
    assert (await submitted(spec, user("hi"), **fields)).sampling.temperature == temperature


async def test_each_data_parallel_rank_is_waited_for_and_described(tiny):
    router = service(tiny, layout=Layout(dp=2))
    await router.authenticator.refresh()
    join(router, "d0")
    assert not router.is_ready()
    join(router, "d1")
    status = router.status()
    assert status.ready
    assert (status.workers[1].shard_pids, status.workers[1].images_encoded) == ([8, 9], 0)
