"""The routes, ids and names of staged batches, on which routers and `baton batch` agree."""

import re
from typing import Any, Final, Literal, TypeAlias

StagedApi: TypeAlias = Literal["openai", "anthropic"]
OpenAiEndpoint: TypeAlias = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
Endpoint: TypeAlias = Literal[OpenAiEndpoint, "/v1/messages"]

MESSAGES: Final = "/v1/messages"
ID_PREFIXES: dict[StagedApi, str] = {"openai": "batch_", "anthropic": "msgbatch_"}
MAX_CUSTOM_ID = 512  # characters


def endpoint_of(url: str) -> str:
    """Files written for other providers have other prefixes than `/v1`, or none."""
    found = re.search(r"(^|/)((chat/)?completions|responses)/?$", url)
    return f"/v1/{found[2]}" if found else url


def is_custom_id(value: Any, *, may_be_number: bool) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= MAX_CUSTOM_ID
    return may_be_number and type(value) is int
