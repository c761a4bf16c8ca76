import msgspec
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from baton.vocabulary.load import load_vocabulary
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
    prompt = PromptLog(tokens, text, [], None)
    found = msgspec.json.encode(echoed_logprobs(prompt, 0, sentencepiece, str).text_offset)
    assert (echoed_text(prompt, sentencepiece), msgspec.json.decode(found)) == (echo, offsets)
