"""The agent workload: coding sessions that share a system prompt and grow by a file each turn.

Tools and their results are written as text, so that every server computes the same prompt.
"""

import asyncio
import json
import random
from dataclasses import replace

from bench.common.load import Sample, Target, connect, send
from bench.report.texts import excerpt
from bench.report.works import SAMPLED, check_reply, checked

TURNS = 4
_GUIDE_CHARACTERS = 3000
# Each is drawn evenly between its bounds.
_RESULT_CHARACTERS, _OUTPUT_TOKENS, _PAUSE_SECONDS = (200, 1400), (16, 64), (0.2, 1.8)
# Sessions begin a little apart, but all within a window, so that more of them are more load.
_APART_SECONDS, _WINDOW_SECONDS = 0.25, 8
_TOOLS = {
    "read_file": ("Read some lines of a file.", "path first_line last_line"),
    "write_file": ("Make a file, or replace all of it.", "path content"),
    "edit_file": ("Replace the one place in a file that holds some text.", "path old new"),
    "search": ("Find the lines that match a regular expression.", "pattern folder"),
    "list_files": ("List the files whose names match a pattern.", "folder pattern"),
    "run": ("Run a shell command, and give what it printed.", "command folder"),
}


def system_prompt(draw: random.Random) -> str:
    """It begins with a number of its own, so that no server has any of it from an earlier run."""

    def declared(name: str, description: str, fields: str) -> str:
        properties = {field: {"type": "string"} for field in fields.split()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        return json.dumps({"name": name, "description": description, "parameters": schema})

    tools = "\n".join(declared(name, *rest) for name, rest in _TOOLS.items())
    return (
        f"Workspace {draw.getrandbits(48)}. You maintain a Python library. Read the code that you "
        f"are shown, say what it does, and call a tool for the next step.\n\nTools:\n{tools}\n\n"
        f"Follow the style of this code:\n{excerpt(draw, _GUIDE_CHARACTERS)[1]}"
    )


async def warm(target: Target, system: str) -> None:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Begin."}]
    await checked(replace(target, api="chat"), [{"messages": messages, "max_tokens": 1}], 1)


async def run_sessions(target: Target, system: str, count: int, seed: str) -> list[Sample]:
    """A session sends its next turn once it has its reply and has paused."""
    target, samples = replace(target, api="chat"), list[Sample]()
    async with connect(target, 600) as client:

        async def converse(number: int) -> None:
            draw, messages = random.Random(f"{seed}/{number}"), [_said("system", system)]
            apart = min(_APART_SECONDS, _WINDOW_SECONDS / count)
            await asyncio.sleep((number + draw.random()) * apart)
            for turn in range(TURNS):
                await asyncio.sleep(draw.uniform(*_PAUSE_SECONDS) if turn else 0)
                name, code = excerpt(draw, draw.randint(*_RESULT_CHARACTERS))
                messages.append(_said("user", f"The result of read_file for {name}:\n{code}"))
                drawn = {"max_tokens": draw.randint(*_OUTPUT_TOKENS), "seed": draw.getrandbits(31)}
                sample = await send(client, target, SAMPLED | drawn | {"messages": messages})
                if sample.error is None:  # a failure counts against goodput instead
                    check_reply(target, drawn["max_tokens"], sample)
                samples.append(sample)
                messages.append(_said("assistant", sample.choices.get(0) or "(no reply)"))

        await asyncio.gather(*map(converse, range(count)))
    return samples


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
