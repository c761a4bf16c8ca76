"""OpenAI's and Anthropic's own clients, for files and batches. They check every reply's types."""

import asyncio
import json
import time

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

CHAT = "/v1/chat/completions"


def chat(text="Hi", **fields):
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": 3, "temperature": 0} | fields


def jsonl(bodies, url=CHAT):
    lines = (
        {"custom_id": f"r{number}", "method": "POST", "url": url, "body": body}
        for number, body in enumerate(bodies)
    )
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def requests(bodies):
    return [{"custom_id": f"r{number}", "params": body} for number, body in enumerate(bodies)]


async def until(read, condition):
    deadline = time.monotonic() + 90
    while not condition(found := await read()):
        assert time.monotonic() < deadline, found
        await asyncio.sleep(0.03)
    return found


class Sdks:
    def __init__(self, url, key="none", **options):
        options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True} | options
        self.openai = AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = AsyncAnthropic(base_url=url, **options)
        self.files, self.batches = self.openai.files, self.openai.batches
        self.messages = self.anthropic.messages.batches

    @classmethod
    def of(cls, rig, key="none", prefix="", **options):
        return cls(f"http://127.0.0.1:{rig.port}{prefix}", key, **options)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.openai.close()
        await self.anthropic.close()

    async def upload(self, data, name="in.jsonl", purpose="batch", **options):
        return await self.files.create(file=(name, data), purpose=purpose, **options)

    async def create(self, file, endpoint=CHAT, **options):
        """`file` is an uploaded one, or its bytes."""
        file = await self.upload(file) if isinstance(file, bytes) else file
        given = {"input_file_id": file.id, "endpoint": endpoint, "completion_window": "24h"}
        return await self.batches.create(**given, **options)

    async def ended(self, batch):
        if batch.id.startswith("msg"):
            return await until(lambda: self.messages.retrieve(batch.id), lambda b: b.ended_at)
        return await until(
            lambda: self.batches.retrieve(batch.id), lambda b: b.status != "in_progress"
        )

    async def lines(self, file_id):
        data = (await self.files.content(file_id)).content
        assert len(data) == (await self.files.retrieve(file_id)).bytes
        return list(map(json.loads, data.splitlines()))

    async def results(self, batch):
        await self.ended(batch)
        lines = await self.messages.results(batch.id)
        return [type(line).model_validate(line.to_dict()) async for line in lines]
