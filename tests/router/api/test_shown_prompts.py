import unicodedata

import msgspec
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.vocabulary.load import load_vocabulary
from baton.vocabulary.offsets import TextOffsets
from router.api.openai.shown_prompts import echoed_logprobs, echoed_text
from router.prompt_log import PromptLog


@pytest.fixture
def sentencepiece(tmp_path):
    """It adds a first token, and a space before the first word."""
    names = ["<s>", "\u2581one", "\u2581two", "?"]
    tokenizer = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "?"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return load_vocabulary(tmp_path)


def echoed(vocabulary, tokens, text):
    prompt = PromptLog(tokens, text, [], None)
    offsets = msgspec.json.encode(echoed_logprobs(prompt, 0, vocabulary, str).text_offset)
    return echoed_text(prompt, vocabulary), msgspec.json.decode(offsets)


@pytest.mark.parametrize(
    ("text", "tokens", "echo", "offsets"),
    [
        ("one two", [0, 1, 2], "one two", [0, 0, 3]),
        ("one<s>two two", [0, 1, 0, 2, 2], "one<s>two two", [0, 0, 3, 6, 9]),
        (None, [0, 1, 2], "<s> one two", [0, 3, 7]),
        (None, [1, 2], "one two", [0, 3]),
    ],
)
def test_offsets_leave_out_what_tokenizing_has_added(sentencepiece, text, tokens, echo, offsets):
    assert not text or sentencepiece.encode(text, add_special_tokens=True) == tokens
    assert echoed(sentencepiece, tokens, text) == (echo, offsets)


@pytest.mark.parametrize("trims", [False, True])
def test_offsets_are_into_the_text_as_it_was_before_normalization(tmp_path, trims):
    names = ["caf\xc3\xa9", "\u0120caf\xc3\xa9", "\u0120au", "\u0120lait", "?"]
    tokenizer = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "?"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=trims)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = load_vocabulary(tmp_path)
    text = unicodedata.normalize("NFD", " ".join(["café au lait"] * 2000))  # it is cut in pieces
    echo, offsets = echoed(vocabulary, vocabulary.encode(text), text)
    assert echo == text
    assert offsets[:1] + offsets[2::3] == [0, *range(8, len(text), 14)]  # of " lait"


@pytest.mark.parametrize(
    ("pieces", "offsets"),
    [
        ([b"a\xe2", b"\x98", b"\x83b", b"", b"c"], [0, 1, 1, 3, 3]),
        ([b"\xe2", b"\xe2", b"a", b"\x98", b"b"], [0, 1, 2, 3, 4]),  # each bad byte is replaced
    ],
)
def test_a_token_has_the_offset_of_the_character_that_it_begins_in(pieces, offsets):
    assert [*map(TextOffsets().place, pieces)] == offsets
