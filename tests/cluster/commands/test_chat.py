"""`baton chat`, against a cluster in this process."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import closing, suppress
from decimal import Decimal

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from baton.errors import SetupError
from baton.specs import Price
from cluster.cli import app
from cluster.output.terminal import show_dollars
from tests.support.http import eventually
from tests.support.images import noise, saved
from tests.support.rig import impatient
from tests.support.scripted import ScriptedRig, kimi_says

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
# Runs only this command, because importing the whole CLI takes seconds.
CHAT = "import typer, cluster.commands.chat.command as it; typer.run(it.chat)"


@pytest.fixture
async def rig(agent_kimi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "weather", "parameters": CITY}]))
    (tmp_path / "schema.json").write_text('{"enum": [{"shape": "noise"}]}', encoding="utf-8-sig")
    (tmp_path / "noise.png").write_bytes(saved(noise(56, 56)))
    price = Price(input=Decimal(1000), cached_input=Decimal(100), output=Decimal(5000))
    spec = replace(impatient(agent_kimi), price=price, aliases=["kimi", "claude-*"])
    async with ScriptedRig(spec) as rig:
        monkeypatch.setenv("BATON_URL", f"127.0.0.1:{rig.port}")
        yield rig


def chat(line, pipe=None):
    options = {"input": pipe, "catch_exceptions": False}
    return asyncio.to_thread(CliRunner().invoke, app, ["chat", *line.split()], **options)


class Terminal:
    def __init__(self, *arguments):
        self._end, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command, env = [sys.executable, "-c", CHAT, *arguments], os.environ | {"TERM": "xterm"}
        self.process = subprocess.Popen(command, env=env, **streams)
        os.close(theirs)
        os.set_blocking(self._end, False)
        self._unread = b""

    def type(self, text):
        os.write(self._end, text.encode())

    async def until(self, text):
        """Gives all that was shown since the last call, to the end of `text`."""

        def has_come():
            with suppress(BlockingIOError):
                self._unread += os.read(self._end, 65536)
            return text.encode() in self._unread

        await eventually(has_come)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode() + text

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._end)


async def test_one_question_gives_its_answer_on_stdout_and_the_rest_on_stderr(rig):
    rig.say(kimi_says("a\x1b[2J\x9b\rb\n\té\u202e", reasoning="Hm\x1b]0;title\x07."))
    for _ in range(2):
        result = await chat("--model kimi --system Brief. Sum up:", pipe="the piped text\n")
    assert result.stdout == "a\\u001b[2J\\u009bb\n\té\\u202e\n"
    assert result.stderr.startswith("Hm\\u001b]0;title\\u0007.\n")
    assert "Brief." in rig.prompts[0] and "Sum up:\n\nthe piped text" in rig.prompts[0]
    form = (
        r"first token .*, (\d+) of (\d+) cached, (\d+) out, (\S+)\nprefill on \S+, decode on (\S+)"
    )
    *counts, cost, decode = re.search(form, result.stderr).groups()
    cached, prompt, output = map(int, counts)
    assert (cached >= 16, prompt, decode) == (True, len(rig.submits[1].tokens), "decode-0")
    assert cost == show_dollars(((prompt - cached) * 1000 + cached * 100 + output * 5000) / 1e6)

    rig.say(kimi_says("", ("weather", {"city": "Lisbon"})))
    result = await chat("--tools tools.json --no-reasoning Hi")
    assert json.loads(result.stdout) == {"name": "weather", "arguments": {"city": "Lisbon"}}
    result = await chat("--schema schema.json --image noise.png --no-reasoning Hi")
    assert json.loads(result.stdout) == {"shape": "noise"} and "<|media_pad|>" in rig.prompts[-1]

    for line, pipe, complaint in [
        ("--tools absent.json Hi", None, "Cannot read absent.json: No such file"),
        ("--schema noise.png Hi", None, "noise.png is not valid JSON"),
        ("--image tools.json Hi", None, "tools.json is not a PNG"),
        ("--tool-choice required Hi", None, "needs --tools"),
        ("--schema schema.json --no-reasoning --max-tokens 2 Hi", None, "not whole"),
        ("--model other Hi", None, "no model 'other'. This cluster has @cf/test/kimi"),
        ("", " \n", "There is no message"),
        ("", b"\x89PNG", "not UTF-8"),
    ]:
        with pytest.raises(SetupError, match=complaint):
            await chat(line, pipe)


async def test_a_model_is_found_by_an_alias_pattern(rig):
    rig.say(kimi_says("Hello.", reasoning="Hm."))
    assert "Hello." in (await chat("--model claude-haiku Hi")).stdout


async def test_the_repl_survives_a_tool_call_an_interruption_and_errors(rig):
    with closing(Terminal("--tools", "tools.json", "--no-reasoning")) as terminal:
        await terminal.until("\n> ")
        rig.say(kimi_says("", ("weather", {"city": "Lisbon"})))
        terminal.type("Is it\\\nwarm?\n")
        assert '"city": "Lisbon"' in await terminal.until("result of weather> ")
        rig.say(kimi_says("\x1b[2J" + "x" * 6000))
        terminal.type("23 C\n")
        assert "\\u001b[2J" in await terminal.until("xxxx")
        assert re.search(r"Is it\nwarm\?.*23 C", rig.prompts[1], re.S)
        terminal.process.send_signal(signal.SIGINT)
        assert "Stopped." in await terminal.until("\n> ")
        await eventually(lambda: not rig.service.fleet.generations, seconds=5)

        terminal.type("/image tools.json\n")
        assert "Error: tools.json is not a PNG" in await terminal.until("\n> ")
        terminal.type("Go on\n")
        await terminal.until("xxxx")
        assert re.search("xxxx.*Go on", rig.prompts[2], re.S)
        assert len({key for order in rig.submits for key in order.sessions}) == 1
        await rig.stop("decode-0")
        assert "Error: " in await terminal.until("\n> ")
        terminal.type("\x04")
        await eventually(lambda: terminal.process.poll() is not None)
        assert terminal.process.returncode == 0


def test_a_small_cost_keeps_two_digits():
    amounts = [0, 0.00000123, 0.0999, 0.25, 1234.5]
    assert list(map(show_dollars, amounts)) == [
        "$0.00",
        "$0.0000012",
        "$0.10",
        "$0.25",
        "$1,234.50",
    ]
