"""A router with no workers, and a Kimi model directory with one token for each byte."""

import base64
import json

import httpx
from msgspec.structs import replace

from baton.models.architecture import VisionConfig
from baton.specs import GroupSpec
from router.api.app import build_app
from router.api.http.parsing import parse
from router.api.openai import bodies
from router.service import Service
from router.settings import Settings
from tests.support.databases import fresh_sqlite

MERGES = [b"ab", b"aa", b"  "]
FIRST_CONTROL = 256 + len(MERGES)
VISIBLE = [
    "<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
    "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>",
]  # fmt: skip
HIDDEN = [
    "<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>",
    "<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>",
]  # fmt: skip
# The first id is left without a name.
IDS = {name: FIRST_CONTROL + 1 + index for index, name in enumerate(VISIBLE + HIDDEN)}
MOONVIT = VisionConfig(
    kind="moonvit", token=IDS["<|media_pad|>"], hidden_size=32, mlp_size=48, layers=1, heads=2,
    patch=14, merge=2, table=(8, 8), norm_epsilon=1e-5,
)  # fmt: skip


def byte_kimi(base, folder, family="kimi_k25", vision=MOONVIT, **config):
    pieces = [bytes([byte]) for byte in range(256)] + MERGES
    rows = [b"%b %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_bytes(b"".join(rows))
    added = {n: {"content": name, "special": name in HIDDEN} for name, n in IDS.items()}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": added} | config)
    )
    shape = replace(base.architecture, family=family, vocab_size=512, vision=vision)
    return replace(base, folder=str(folder), architecture=shape, max_context=8192)


def service(spec, **changes):
    sizes = ("replicas", "kv_blocks", "threads", "step_tokens", "max_running", "max_queued")
    settings = dict.fromkeys(sizes, 1) | changes
    group = GroupSpec(name="decode", role="decode", model=spec, transfer_timeout=1, **settings)
    return Service([group], None, Settings(database=fresh_sqlite()))


def client(spec):
    transport = httpx.ASGITransport(build_app(service(spec)))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


def encode(encoder, *messages, **fields):
    body = json.dumps({"messages": messages} | fields).encode()
    return encoder.encode(parse(body, bodies.TokenizeBody).request().prompt, "messages")


def spell(encoder, tokens):
    """The prompt's text, with each real control token in «»."""
    control = set(encoder.tokenizer.control_tokens.values())
    pieces = [(token, encoder.tokenizer.piece(token)) for token in tokens]
    return b"".join("«%b»".encode() % p if t in control else p for t, p in pieces).decode()
