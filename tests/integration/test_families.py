"""Sparse, windowed and recurrent models through real workers, links and NIXL.

On CPUs a reply's log-probabilities are the same bits however its caches were filled.
"""

import asyncio
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from baton.models.layout import Layout
from baton.specs import GroupSpec
from cluster.config import Draft, Model
from cluster.planning.models import resolve_model
from tests.integration.test_failover import forgiving, generated, stalled_after
from tests.integration.test_overlap import REQUESTS
from tests.support.dsa import write_deepseek_v32, write_glm
from tests.support.http import cached, eventually
from tests.support.models import write_tiny_model
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.rig import Rig, count_computed, group
from tests.support.submits import prompt
from tests.support.windows import write_gpt_oss

PROMPT = prompt(300)
HOT = {"temperature": 2, "seed": 3, "max_tokens": 90, "logprobs": 1, "return_token_ids": True}
slow = pytest.mark.slow
FAMILIES = {
    "qwen3_5": write_qwen3_5,
    "gpt_oss": write_gpt_oss,
    "glm_moe_dsa": write_glm,
    "qwen3_5_moe": partial(write_qwen3_5, moe=True, whole=False),
    "deepseek_v32": write_deepseek_v32,
    "smollm3": partial(
        write_tiny_model, family="smollm3", no_rope_layer_interval=2, pad_token_id=0
    ),
}
ALL = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[slow] * (n > 2)) for n, name in enumerate(FAMILIES)]
)
WITH_STATE = pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gpt_oss", marks=slow)])


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    folders = {}

    def load(family, dtype="bfloat16", mtp=False):
        if family not in folders:
            folders[family] = str(FAMILIES[family](tmp_path_factory.mktemp(family)))
        draft = Draft(source="mtp", fixed_tokens=3) if mtp else None
        return forgiving(resolve_model(Model(source=folders[family], dtype=dtype, draft=draft)))

    return load


async def ask(rig, tokens=PROMPT, **fields):
    reply = (await rig.post(tokens, **HOT | fields)).json()
    await rig.drained()
    return cached(reply), reply["choices"]


async def undisturbed(model, tokens=PROMPT):
    async with Rig(group(replace(model, draft=None), "decode", step_tokens=512)) as rig:
        return (await ask(rig, tokens))[1]


def received(rig):
    return sum(worker.load().kv_bytes_received for worker in rig.workers.values())


@ALL
async def test_the_bits_are_the_same_cold_cached_handed_over_and_failed_over(load, family):
    model = load(family)
    expected = await undisturbed(model)
    async with Rig(group(model, "prefill"), group(model, "decode", replicas=2)) as rig:
        workers = [rig.workers[f"decode-{n}"] for n in range(2)]
        with stalled_after(workers[0], 30), stalled_after(workers[1], 30):
            reply = rig.post(PROMPT, **HOT)
            await generated(rig, 30)
            (name,) = (n for n, w in rig.workers.items() if w in workers and w.load().running)
            state = model.state
            size = (
                16 * model.kv.block_bytes + state.block_bytes
                if state
                else 18 * model.kv.block_bytes
            )
            assert received(rig) == size
            await rig.stop(name)
        assert (await reply).json()["choices"] == expected
        assert rig.service.fleet.dispatcher.counts["failovers"] == 1
        assert await ask(rig) == (256 if state else 288, expected)
        assert not any(worker.load().failed_transfers for worker in rig.workers.values())


@slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("prefill", "decode"), [(Layout(), Layout(tp=2)), (Layout(tp=2), Layout(dp=2))], ids=str
)
async def test_a_hand_over_between_layouts_matches_transformers(load, family, prefill, decode):
    model = load(family, "float32")
    groups = group(model, "prefill", layout=prefill), group(model, "decode", layout=decode)
    async with Rig(*groups) as rig:
        computed = count_computed(rig)
        _, (choice,) = await ask(rig, max_tokens=40)
        assert received(rig)
        assert computed.pop() == 300 + 39
    tokens = torch.tensor([PROMPT + choice["token_ids"]])
    oracle = AutoModelForCausalLM.from_pretrained(
        model.folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = oracle(tokens).logits[0, 299:-1].log_softmax(1).gather(1, tokens[:, 300:].T)
    found = torch.tensor(choice["logprobs"]["token_logprobs"])
    assert (found - expected[:, 0]).abs().max() < 1e-3


async def run_crowded(model, layout, draft_tokens=0, **sizes):
    """Returns the replies, and how many preemptions and accepted and rejected drafts there were."""
    groups = [
        group(model, "prefill", layout=layout),
        group(model, "decode", layout=layout, draft_tokens=draft_tokens, **sizes),
    ]
    async with Rig(*groups) as rig:
        posts = (
            rig.post(prompt(50, 9) + tokens, seed=1, logprobs=1, **fields)
            for tokens, fields in REQUESTS
        )
        choices = [reply.json()["choices"] for reply in await asyncio.gather(*posts)]
        loads = [worker.load() for worker in rig.workers.values()]
    counts = (
        (x.preemptions, x.accepted_drafts, x.drafted_tokens - x.accepted_drafts) for x in loads
    )
    return choices, [sum(own) for own in zip(*counts, strict=True)]


@slow
@pytest.mark.parametrize("overlaps", [False, True], ids=["serial", "overlapped"])
@pytest.mark.parametrize(
    ("family", "mtp", "layout"),
    [
        ("qwen3_5", False, Layout()),
        ("qwen3_5", True, Layout(tp=2)),
        ("qwen3_5_moe", True, Layout(dp=2, ep=2)),
        ("gpt_oss", False, Layout(tp=2)),
        ("glm_moe_dsa", True, Layout()),
    ],
    ids=str,
)
async def test_drafts_preemption_and_hand_overs_together_change_no_bit(
    load, family, mtp, layout, overlaps, monkeypatch
):
    model = load(family, mtp=mtp)
    expected, counts = await run_crowded(replace(model, draft=None), layout)
    assert counts == [0, 0, 0]
    monkeypatch.setattr(GroupSpec, "overlaps", overlaps)
    slots = 8 if model.state else 0
    choices, counts = await run_crowded(model, layout, 7, kv_blocks=17, state_slots=slots)
    assert choices == expected
    assert all(counts)


@slow
@pytest.mark.parametrize("family", ["qwen3_5", "glm_moe_dsa"])
async def test_a_drafting_stream_fails_over_without_changing(load, family):
    model = load(family, mtp=True)
    expected = await undisturbed(model)
    groups = group(model, "prefill"), group(model, "decode", replicas=2, draft_tokens=3)
    async with Rig(*groups) as rig:
        workers = [rig.workers[f"decode-{n}"] for n in range(2)]
        with stalled_after(workers[0], 15), stalled_after(workers[1], 15):
            reply = rig.post(PROMPT, **HOT)
            await generated(rig, 15)
            (name,) = (n for n, w in rig.workers.items() if w in workers and w.load().running)
            await rig.stop(name)
        assert (await reply).json()["choices"] == expected
        # The draft needs the target's output for the last cached token, so that one runs again.
        assert await ask(rig) == ((256 if model.state else 288) - 1, expected)


@WITH_STATE
async def test_a_turn_computes_its_new_tokens_and_less_than_one_interval(load, family):
    """Long turns go to the prefill worker, which pulls the history from the decode worker."""
    model = load(family)
    async with Rig(group(model, "prefill"), group(model, "decode", replicas=2)) as rig:
        computed, history, session = count_computed(rig), [], {"x-session-affinity": "a"}
        for turn, new in enumerate([200, 9, 400, 30, 150]):
            tokens = history + prompt(new, turn)
            _, choices = await ask(rig, tokens, headers=session)
            assert computed.pop() - (HOT["max_tokens"] - 1) <= new + 64
            history = tokens + choices[0]["token_ids"]
    assert choices == await undisturbed(model, tokens)


@WITH_STATE
async def test_a_second_session_reuses_the_system_prompt(load, family):
    model = load(family)
    system = {"role": "system", "content": bytes(prompt(700)).decode()}
    async with Rig(group(model, "prefill"), group(model, "decode", replicas=2)) as rig:
        computed = count_computed(rig)
        for name in "abc":
            body = {"messages": [system, {"role": "user", "content": name * 200}], "max_tokens": 1}
            headers = {"x-session-affinity": name}
            reply = (await rig.http.post("/v1/chat/completions", json=body, headers=headers)).json()
            await rig.drained()
            skipped = reply["usage"]["prompt_tokens"] - computed.pop()
            assert skipped == 0 if name == "a" else skipped >= 700 - 64


@WITH_STATE
async def test_checkpoints_come_back_from_the_disk_after_a_restart(load, family, tmp_path):
    model = load(family)
    disk = {"disk_blocks": 64, "disk_states": 8, "disk_folder": str(tmp_path)}
    spec = group(model, "decode", layout=Layout(tp=2), **disk)
    async with Rig(spec) as rig:
        _, expected = await ask(rig)
    async with Rig(spec) as rig:
        assert await ask(rig) == (256, expected)
    for path in tmp_path.rglob("states/**/*.blocks"):
        path.write_bytes(bytes(path.stat().st_size))
    async with Rig(spec) as rig:
        assert await ask(rig) == (0, expected)
        assert rig.decode.load().failed_copies


@WITH_STATE
async def test_a_corrupt_checkpoint_is_only_a_cache_miss(load, family):
    model = load(family)
    async with Rig(group(model, "prefill"), group(model, "decode")) as rig:
        states = rig.decode.exchange._shards.states

        async def corrupted(*arguments, read=states.read):
            return [bytes(len(own)) for own in await read(*arguments)]

        states.read = corrupted
        assert (await ask(rig))[1] == await undisturbed(model)
        assert rig.decode.load().failed_transfers == 1


@WITH_STATE
async def test_a_draining_worker_hands_a_stream_over_with_its_checkpoint(load, family):
    model = load(family)
    async with Rig(group(model, "decode", replicas=2)) as rig:
        workers, computed = list(rig.workers.values()), count_computed(rig)
        with stalled_after(workers[0], 30), stalled_after(workers[1], 30):
            reply = rig.post(PROMPT, **HOT)
            await generated(rig, 30)
            old, new = sorted(workers, key=lambda worker: -worker.load().running)
            old.commands.drain()
            await eventually(lambda: new.load().decodes)
        assert (await reply).json()["choices"] == await undisturbed(model)
        assert computed.pop() <= 300 + 90 + 16  # it went on from the checkpoint at 320


@WITH_STATE
async def test_a_drained_session_keeps_its_prompts_checkpoint_beside_its_replys(load, family):
    """The next turn needs the first if its template drops the reasoning."""
    async with Rig(group(load(family), "decode", replicas=3)) as rig:
        session = {"x-session-affinity": "a"}
        await ask(rig, headers=session)
        *others, old = sorted(rig.workers.values(), key=lambda worker: worker.load().blocks_cached)
        old.commands.drain()
        await eventually(lambda: sorted(new.load().states_cached for new in others) == [0, 3])
        await rig.drained()
        await rig.stop(next(name for name, worker in rig.workers.items() if worker is old))
        await eventually(lambda: len(rig.service.fleet.workers) == 2)
        assert (await ask(rig, [*PROMPT, *prompt(9, 1)], headers=session))[0] == 256


@slow
@pytest.mark.parametrize(("family", "mtp"), [("gpt_oss", False), ("qwen3_5", True)])
async def test_running_cached_blocks_again_for_a_state_changes_no_bit(load, family, mtp):
    model, forked = load(family, mtp=mtp), PROMPT[:200] + prompt(40, 1)
    async with Rig(group(model, "decode", draft_tokens=3)) as rig:
        await ask(rig)
        assert await ask(rig, forked) == (0, await undisturbed(model, forked))
        assert (await ask(rig, forked[:220]))[0] == 192 - mtp


@slow
async def test_a_burst_of_hand_overs_keeps_its_checkpoints_in_a_pool_full_of_sessions(load):
    model = load("qwen3_5")
    async with Rig(group(model, "prefill"), group(model, "decode", state_slots=16)) as rig:
        for n in range(16):
            await ask(rig, prompt(70, n + 1), max_tokens=1, headers={"x-session-affinity": str(n)})
        computed = count_computed(rig)
        await asyncio.gather(*(ask(rig, prompt(400, -n - 99), max_tokens=1) for n in range(6)))
        assert computed.pop() == 6 * 400
