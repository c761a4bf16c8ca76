import asyncio
import json
import math
import re
from itertools import cycle

import pytest
from msgspec.structs import replace
from typer import Exit

from baton.errors import SetupError
from baton.models.layout import Layout
from cluster.checks import transfers
from cluster.checks.doctor.links import check_links
from cluster.checks.findings import Finding, report
from cluster.checks.subject import Caller, Logprobs
from cluster.checks.verify import recall
from cluster.checks.verify.reuse import distance
from cluster.commands.verify import verify
from cluster.config import Draft, Model
from cluster.planning.models import resolve_model
from tests.support.databases import make_key
from tests.support.drafts import write_eagle
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.rig import Rig, group
from tests.support.scripted import kimi_says

FACTS = {
    "France": "Paris.",
    "Japan": "Tokyo.",
    "Juliet": "Shakespeare.",
    "planet": "Jupiter.",
    "ocean": "The Pacific.",
    "17 times": "391",
    "number is written": "4729",
    "as JSON": '{"name": "Maria", "age": 34, "city": "Lisbon"}',
    "celsius": "It is 27 degrees.",
    "temperature in Lisbon": kimi_says("", ("get_temperature", {"city": "Lisbon"})),
}
TOPICS = ("queen", "passkey", "astronaut", "dragon", "robot")


@pytest.fixture
def run(capsys):
    """Returns the exit status, and each check's findings."""

    async def run(rig, *only, **options):
        status, found = 0, {}
        try:
            url = f"127.0.0.1:{rig.port}"
            await asyncio.to_thread(verify, url, only=list(only), as_json=True, **options)
        except Exit as end:
            status = end.exit_code
        result = json.loads(capsys.readouterr().out)
        assert result["ok"] == (status == 0)
        for finding in result["findings"]:
            found.setdefault(finding["check"], []).append(Finding(**finding))
        return status, found

    return run


def outcomes(found):
    return {check: " ".join(each.outcome for each in own) for check, own in found.items()}


def pair(model, **decode):
    sizes = {"kv_blocks": 1024, "step_tokens": 256}
    return Rig(group(model, "prefill", **sizes), group(model, "decode", **sizes | decode))


def spoil_after_checksums(rig, spoil):
    """Makes KV wrong but with valid checksums, as from a prefill worker that miscomputes."""
    memory = rig.decode.runner.memory
    checksums = memory.checksums

    def check_then_spoil(blocks, part):
        found = checksums(blocks, part)
        memory.part(part)[blocks] = spoil(memory.part(part)[blocks])
        return found

    memory.checksums = check_then_spoil


def make_knowing(rig, memory=None):
    """A fake model that answers from the last `memory` bytes of its prompt, in Kimi's format."""
    submit, colours = rig.decode.scheduler.submit, cycle(("Red.", "Green.", "Blue."))

    def answer(prompt):
        if "What color" in prompt:
            return next(colours)
        story, _, question = prompt.rpartition("\n\n")
        if topic := next((topic for topic in TOPICS if topic in question), None):
            return "".join(re.findall(rf"The {topic}[^.]*\.", story[-memory:] if memory else story))
        return next((text for key, text in FACTS.items() if key in prompt), "")

    def answering(order, *rest):
        result = submit(order, *rest)
        prompt = rig.prompts[-1]
        rig.say(kimi_says(answer(prompt), reasoning="Hm." if prompt.endswith("<think>") else None))
        return result

    rig.decode.scheduler.submit = answering


async def test_an_able_kimi_passes_every_check(scripted, run):
    make_knowing(scripted)
    status, found = await run(scripted, "answers,reasoning,tools,structured,images")
    assert status == 0
    assert outcomes(found) == {
        "answers": "pass",
        "reasoning": "pass",
        "tools": "pass pass pass",
        "structured": "pass",
        "images": "pass pass",
    }


async def test_nothing_is_excused_for_kimi(scripted, run):
    scripted.say("\x1b[2J Red and blue")
    status, found = await run(scripted, "answers,reasoning,images")
    assert status == 1
    assert outcomes(found) == {"answers": "fail", "reasoning": "fail", "images": "fail fail"}
    assert "Expected 'Paris'" in found["answers"][0].detail
    assert r"'\x1b[2J Red and blue'" in found["answers"][0].detail


async def test_recall_fills_its_context_and_finds_where_memory_ends(scripted, run):
    make_knowing(scripted, memory=600)
    status, found = await run(scripted, "recall", context=1024)
    assert (status, outcomes(found)) == (1, {"recall": "pass fail"})
    assert (
        "2 of 5 facts were missed. Expected 'Marzipan' from depth 0%" in found["recall"][1].detail
    )
    assert 900 < max(len(order.tokens) for order in scripted.submits) <= 1024 - 48


async def test_recall_says_which_lengths_it_had_no_time_for(scripted, run, monkeypatch):
    make_knowing(scripted)
    monkeypatch.setattr(recall, "_MAX_SECONDS", 0)
    status, found = await run(scripted, "recall")
    assert (status, outcomes(found)) == (0, {"recall": "pass skip"})
    assert "--context 8192" in found["recall"][1].detail


async def test_random_weights_fail_though_all_of_baton_works(tiny, run):
    async with pair(tiny) as rig:
        status, found = await run(rig)
    assert status == 1
    assert outcomes(found) == {
        "answers": "fail",
        "reasoning": "skip",
        "tools": "pass skip skip",
        "structured": "skip",
        "images": "skip",
        "cache": "pass",
        "prefill": "pass",
        "drafts": "skip",
        "recall": "skip",
    }
    assert "identical" in found["prefill"][0].detail


async def test_a_random_draft_warns_and_fails_no_other_check(tiny_folder, tmp_path, run):
    draft = Draft(source=str(write_eagle(tmp_path, tiny_folder)), fixed_tokens=1)
    model = resolve_model(Model(source=str(tiny_folder), draft=draft, max_context=320))
    async with pair(model, draft_tokens=8) as rig:
        status, found = await run(rig, "cache,prefill,drafts")
    assert (status, outcomes(found)) == (0, {"cache": "pass", "prefill": "pass", "drafts": "warn"})
    assert "287 of 300 tokens were cached" in found["cache"][0].detail


async def test_in_one_layout_the_smallest_change_to_transferred_kv_fails(tiny, run):
    def flip_lowest_bits(blocks):
        blocks[..., ::2] ^= 1
        return blocks

    async with pair(tiny) as rig:
        spoil_after_checksums(rig, flip_lowest_bits)
        status, found = await run(rig, "prefill")
    assert status == 1
    assert re.search(r"differ by 0\.0\d+, where 0 is allowed", found["prefill"][0].detail)


async def test_across_layouts_rounding_passes_and_wrong_kv_fails(tiny, run):
    sizes = {"step_tokens": 256, "threads": 1}
    prefill = group(tiny, "prefill", layout=Layout(tp=2), **sizes)
    async with Rig(prefill, group(tiny, "decode", **sizes)) as rig:
        status, found = await run(rig, "prefill")
        assert status == 0 and "0.5 is allowed" in found["prefill"][0].detail
        spoil_after_checksums(rig, lambda blocks: blocks[:, ::-1])
        status, found = await run(rig, "prefill")
        assert status == 1 and "where 0.5 is allowed" in found["prefill"][0].detail


async def test_right_answers_do_not_pass_unless_kv_was_transferred(tiny, run, monkeypatch):
    monkeypatch.setattr(transfers, "_COUNTER_SECONDS", 0.3)
    async with pair(tiny) as rig:
        rig.decode.exchange.pull = lambda holder, lease, attachment: rig.decode.scheduler.end_fetch(
            lease.request
        )
        status, found = await run(rig, "prefill")
    assert status == 1 and ", 0 of " in found["prefill"][0].detail


async def test_bad_input_and_what_cannot_be_checked(tiny, run):
    async with Rig(group(tiny, "decode")) as rig:
        status, found = await run(rig, "prefill")
        assert (status, outcomes(found)) == (1, {"prefill": "skip"})
        for only, options, message in (
            (["speed"], {}, "no check 'speed'"),
            ([], {"model": "other"}, "no model 'other'. It has 'tiny'"),
            ([], {"context": 5000}, "served with 4096"),
        ):
            with pytest.raises(SetupError, match=message):
                await run(rig, *only, **options)
        key = make_key(rig.settings.database, "acme")
        await rig.service.authenticator.refresh()
        with pytest.raises(SetupError, match="key is missing"):
            await run(rig)
        status, found = await run(rig, "cache", "prefill", api_key=key)
        assert (status, outcomes(found)) == (0, {"cache": "pass", "prefill": "skip"})
        assert "admin key" in found["prefill"][0].detail


def test_replies_are_compared_only_while_they_follow_the_same_text():
    tie, other = {"a": -0.7, "b": -0.8}, {"a": -0.8, "b": -0.7}
    ours = Logprobs(["a", "x"], [tie, {"x": 0.0}])
    assert distance(ours, Logprobs(["b", "y"], [other, {"y": 0.0, "x": -9.0}])) == pytest.approx(
        0.1
    )
    assert distance(ours, Logprobs(["a"], [{"a": None}])) == math.inf


def test_a_report_shows_no_markup_and_no_control_character(capsys):
    assert not report([Finding("a", "fail", "[red]\x1b[2J", "one\ntwo")], as_json=False)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [["FAIL", "a", r"[red]\u001b[2J"], ["one", "two"]]


@pytest.mark.ops
async def test_the_default_model_passes(smol, run):
    async with pair(smol) as rig:
        status, found = await run(rig, "answers,structured,cache,prefill,recall", context=512)
    assert (status, set(outcomes(found).values())) == (0, {"pass"}), found


@pytest.mark.long
async def test_on_real_weights_the_tolerance_tells_a_layout_from_one_wrong_head(smol, run):
    def lose_a_head(blocks):
        blocks[:, 0] = 0
        return blocks

    prefill = group(smol, "prefill", layout=Layout(tp=3), threads=1, step_tokens=256)
    async with Rig(prefill, group(smol, "decode", step_tokens=256)) as rig:
        status, found = await run(rig, "prefill")
        assert status == 0 and "0.5 is allowed" in found["prefill"][0].detail
        spoil_after_checksums(rig, lose_a_head)
        status, found = await run(rig, "prefill")
        assert status == 1 and "where 0.5 is allowed" in found["prefill"][0].detail


@pytest.mark.long
async def test_granite_passes_with_tools_and_nothing_excused(granite, run):
    async with pair(granite) as rig:
        status, found = await run(rig, "answers,tools,structured,recall", context=2048, strict=True)
    assert status == 0, found


@pytest.mark.long
async def test_smolvlm_passes_with_images_and_nothing_excused(smolvlm, run):
    async with pair(smolvlm) as rig:
        status, found = await run(rig, "images", strict=True)
    assert (status, outcomes(found)) == (0, {"images": "pass pass"})


async def test_a_model_whose_tool_format_is_unknown_is_not_said_to_call_tools(tiny, run):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} WITH "
        "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    async with Rig(group(replace(tiny, chat_template=template), "decode")) as rig:
        search = "/client/v4/accounts/me/ai/models/search"
        assert "function_calling" not in (await rig.http.get(search)).text
        (entry,) = (await rig.http.get(search + "?format=openrouter")).json()["data"]
        assert entry["supported_features"] == ["json_mode", "structured_outputs"]
        for strict, outcome in ((False, "skip"), (True, "fail")):
            _, found = await run(rig, "tools", strict=strict)
            assert outcomes(found) == {"tools": outcome}
            assert "`tool_format`" in found["tools"][0].advice


async def test_a_model_with_states_is_checked_up_to_its_checkpoints(run, tmp_path, monkeypatch):
    model = resolve_model(Model(source=str(write_qwen3_5(tmp_path))))
    async with pair(model) as rig:
        status, found = await run(rig, "cache", "prefill")
        assert (status, outcomes(found)) == (0, {"cache": "pass", "prefill": "pass"})
        assert "256 of 300 tokens" in found["cache"][0].detail
        links = await asyncio.to_thread(
            list, check_links(Caller(f"127.0.0.1:{rig.port}", None, 60))
        )
        assert [each.outcome for each in links if each.check == "links"] == ["pass"]
        monkeypatch.setattr(transfers, "_COUNTER_SECONDS", 0.5)
        rig.decode._state_bytes = 0  # as if only the blocks had arrived
        assert outcomes((await run(rig, "prefill"))[1]) == {"prefill": "fail"}
