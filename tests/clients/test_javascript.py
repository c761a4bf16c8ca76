"""Runs Baton's replacement for Workers AI's `env.AI` binding, and the AI SDK, under Node."""

import asyncio
import json
from pathlib import Path
from subprocess import PIPE

import pytest
from msgspec.structs import replace

from tests.support.needs import need, need_program
from tests.support.rig import Rig, group
from tests.support.scripted import NAME, ScriptedRig, kimi_says

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture(scope="module", autouse=True)
def packages():
    need_program("node")
    need(
        (HERE / "node_modules").is_dir(),
        "`make test-slow` installs the npm packages",
    )


async def node(script, rig, *arguments):
    command = ["node", HERE / script, f"http://127.0.0.1:{rig.port}", *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    try:
        output, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, (output + errors).decode()
    return output


async def test_the_js_client_behaves_as_the_workers_ai_binding(scripted):
    scripted.say("Hello.")
    await node("binding.mjs", scripted, NAME)


@pytest.mark.parametrize("provider", ["workers", "compatible"])
async def test_granite_finishes_a_streamed_tool_loop(granite, provider):
    async with Rig(group(granite, "decode")) as rig:
        loop = json.loads(await node("tool-loop.mjs", rig, granite.name, provider))
    assert loop["ran"] == [{"city": "Lisbon"}]
    call, answer = loop["steps"]
    assert (call["finish"], call["text"], call["cached"]) == ("tool-calls", "", 0)
    assert (answer["finish"], "23" in answer["text"]) == ("stop", True), answer
    assert answer["cached"] >= (call["prompt"] + call["output"] - 1) // 16 * 16 > 0
    assert loop["parts"]["tool-input-delta"] > 1 and loop["parts"]["text-delta"] > 1


async def test_the_provider_keeps_legacy_calls_apart(agent_kimi):
    cities = [{"city": "Lisbon"}, {"city": "Porto"}]
    async with ScriptedRig(replace(agent_kimi, result_shape="legacy")) as rig:
        rig.say(kimi_says("", *(("weather", city) for city in cities)))
        loop = json.loads(await node("tool-loop.mjs", rig, NAME, "workers"))
    assert loop["ran"][:2] == cities
