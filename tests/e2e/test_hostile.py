"""A short form of the chaos benchmark's hostile clients and losses, without its timings."""

import pytest

from bench.chaos.checks import judge_clients
from bench.chaos.clients import run_client
from bench.chaos.distinct import run_distinct
from bench.chaos.losses import LOSSES
from bench.chaos.tenants import two_tenants

pytestmark = pytest.mark.slow

BUDGET = 1 << 30  # the least that takes the largest bodies
# Each with an outcome that shows that it met a limit. The slow ones may have none yet.
SHORT_FORM = {
    "26,000 unfinished headers": None,
    "26,000 requests with a wrong key": "503",
    "A flood of cheap requests with a key": "200",
    "4,096 small uploads that stall": "429",
    "20 uploads of 120 MiB that stall": "429",
    "gRPC messages of 100 MiB with no key": "UNAUTHENTICATED",
    "Bodies past the limit": "413",
    "120,000 choices, and a hang-up": "hung up",
    "A slow regex with 128 choices": None,
    "Blank images past the limit": "400",
}


@pytest.fixture(scope="module")
def tenants(agent_kimi, tmp_path_factory):
    model = {"source": agent_kimi.folder, "max_context": 8192}
    with two_tenants(model, tmp_path_factory.mktemp("hostile"), router_memory=BUDGET) as running:
        yield running


@pytest.mark.parametrize("name", SHORT_FORM)
async def test_beside_a_hostile_client_others_are_served_within_the_budget(tenants, name):
    run = await run_client(tenants, name, 10, "seed", min_seconds=6 if "120 MiB" in name else 2)
    assert [
        check for check in judge_clients([run], BUDGET, is_timed=False) if check.is_met is False
    ] == []
    assert SHORT_FORM[name] in (None, *run.seen)


async def test_distinct_requests_all_succeed(tenants):
    assert (await run_distinct(tenants, 200, "seed")).failed == []


@pytest.mark.parametrize("name", ["A key is revoked", "The router is killed", "SIGTERM"])
async def test_a_stream_that_is_cut_short_is_billed(tenants, name):
    outcome = await LOSSES[name](tenants)
    assert outcome.is_right, outcome.found
