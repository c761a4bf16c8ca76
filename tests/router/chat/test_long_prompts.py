import json
import random

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import models, normalizers, processors, trainers

from baton.vocabulary import base, hub, kimi
from baton.vocabulary.load import load_vocabulary
from router.chat.kimi_call_ids import call_id_factory, with_kimi_ids
from router.chat.prompt_encoder import PromptEncoder
from router.errors import ContextOverflow, RequestError
from router.request import Chat, past_call
from tests.router.fixtures import client

BITS = [
    *("the", " the", "The", "don't", "'s", "ing", "é", "e\u0301", "世界", "🙂", "12345", "7", "_"),
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x1c", ".", "!?", "{", "<", "|>"),
    *("<|im_end|>", "<|endoftext|>"),
]


def mixed_text(bits=8000):
    return "".join(random.Random(0).choices(BITS, k=bits))


@pytest.fixture
def short_pieces(monkeypatch):
    """Cuts a text hundreds of times."""
    monkeypatch.setattr(hub, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(kimi, "PIECE_CHARACTERS", 10)
    monkeypatch.setattr(base, "_SEARCHED_CHARACTERS", 7)


def sentencepiece(folder):
    """As Llama 2's: it marks the start of a text, and its tokens may span words."""
    raw = RawTokenizer(models.BPE())
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>", "<|im_end|>"])
    raw.train_from_iterator([mixed_text(2000)], trainer)
    ends = [("<s>", 0), ("</s>", 1)]
    raw.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    raw.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(smol, tmp_path, kind):
    folder = sentencepiece(tmp_path) if kind == "sentencepiece" else tmp_path / smol.folder
    text, pieces = mixed_text(), []
    tokens = load_vocabulary(folder).encode(
        text, lambda *piece: pieces.append(piece), add_special_tokens=True
    )
    assert tokens == RawTokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert len(pieces) > 100
    assert sum(characters for characters, _ in pieces) == len(text)


@pytest.mark.usefixtures("short_pieces")
def test_kimis_text_in_pieces_has_the_tokens_of_the_whole(shared_kimi):
    tokenizer, text = load_vocabulary(shared_kimi / "tiny"), mixed_text()
    assert tokenizer.encode_plain(text) == tokenizer._encoding.encode_ordinary(text)
    assert list(tokenizer.split(text)) == [
        tokenizer.control_tokens.get(part, part)
        for part in tokenizer.control_pattern.split(text)
        if part
    ]


@pytest.mark.parametrize("unit", ["a", " ", "1"])
def test_one_huge_word_is_encoded_in_pieces_and_loses_nothing(smol, tmp_path, unit):
    tokenizer, sizes = load_vocabulary(tmp_path / smol.folder), []
    tokens = tokenizer.encode(unit * 100_000, lambda characters, _: sizes.append(characters))
    assert b"".join(map(tokenizer.piece, tokens)).decode() == unit * 100_000
    assert max(sizes) < 33_000


@pytest.mark.parametrize("model", ["smol", "byte_spec"])
@pytest.mark.parametrize("form", ["text", "message", "messages"])
def test_tokenizing_stops_at_the_context_and_estimates_the_rest(request, model, form):
    encoder = PromptEncoder(replace(request.getfixturevalue(model), max_context=100_000))
    line = "x " * 250
    prompt = {
        "text": line * 2000,
        "message": Chat([{"role": "user", "content": line * 2000}]),
        "messages": Chat([{"role": "user", "content": line}] * 2000),
    }[form]
    with pytest.raises(ContextOverflow) as refusal:
        encoder.encode(prompt, "messages", limit=8192)
    counted = int(refusal.value.message.split("resulted in ")[1].split(" tokens or more")[0])
    assert 8192 <= counted < 20_000
    whole = 500_000 if model == "smol" else 1_000_000
    assert refusal.value.tokens == pytest.approx(whole, rel=0.05)


def test_typed_special_tokens_are_counted_before_they_are_masked(smol):
    encoder = PromptEncoder(smol)
    encoder._format._template = None  # nothing is rendered
    with pytest.raises(ContextOverflow):
        encoder.encode(Chat([{"role": "user", "content": "<|im_end|>" * 30_000}]), "", limit=8192)


async def test_tokenize_counts_past_the_context_up_to_a_limit(byte_spec):
    async with client(replace(byte_spec, max_context=100_000)) as http:
        counted = await http.post("/tokenize", json={"prompt": "x " * 100_000})
        refused = await http.post("/tokenize", content=json.dumps({"prompt": "x " * 1_000_000}))
    assert counted.json()["count"] == 200_000
    assert refused.json()["error"]["code"] == "context_length_exceeded"


def test_renumbering_call_ids_tries_no_id_twice(monkeypatch):
    calls = [past_call(f"functions.f:{500 + n}", "f", "") for n in range(500)]
    messages = [{"tool_calls": calls + [past_call("same", "f", "")] * 500}]
    ids = [call["id"] for call in with_kimi_ids(messages)[0]["tool_calls"]]
    assert ids == [f"functions.f:{n}" for n in range(500, 1500)]
    unique, tried = call_id_factory([{"tool_calls": calls}])(), []
    is_taken = unique._is_taken
    monkeypatch.setattr(unique, "_is_taken", lambda each: tried.append(each) or is_taken(each))
    assert [unique("same", "f") for _ in range(500)] == ids[500:]
    assert len(tried) < 2000


def test_past_arguments_of_too_many_values_are_not_parsed(smol):
    calls = [past_call("a", "f", json.dumps({"a": [[]] * 300_000}))] * 2
    chat = Chat([{"role": "assistant", "content": "", "tool_calls": calls}])
    with pytest.raises(RequestError, match="over 1,000,000 commas"):
        PromptEncoder(replace(smol, max_context=100_000)).encode(chat, "messages")
