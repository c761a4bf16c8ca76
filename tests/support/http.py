import asyncio
import json
import time


def events(text):
    """The data frames of a server-sent event stream, parsed, with [DONE] as it is."""
    frames = [frame[6:] for frame in text.split("\n\n") if frame.startswith("data: ")]
    return [frame if frame == "[DONE]" else json.loads(frame) for frame in frames]


def streamed_text(frames):
    choices = [c for f in frames if isinstance(f, dict) for c in f.get("choices", [])]
    own = [choice for choice in choices if choice["index"] == 0]
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in own)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
    return result


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result
