"""Bodies that msgspec alone cannot read, and that the docs promise to accept."""

import json

import pytest

from router.api.http.parsing import parse
from router.api.openai.bodies import CompletionBody
from router.api.workers_ai.items import read_items
from router.errors import RequestError
from router.settings import QueueSettings

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("is_escaped", [True, False])
def test_a_lone_surrogate_is_replaced_and_all_other_text_is_kept(encoding, is_escaped):
    text = json.dumps({"prompt": "é😀 \ud83d \\ud83d \ude00"}, ensure_ascii=is_escaped)
    body = parse(text.encode(encoding, "surrogatepass"), CompletionBody)
    assert body.prompt == "é😀 \ufffd \\ud83d \ufffd"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("text", "field"),
    [
        ('{"temperature": NaN}', "body"),
        ('{"prompt": "a",', "body"),
        ('{"temperature": "hot"}', "temperature"),
        ('{"use_beam_search": true}', "use_beam_search"),
    ],
)
def test_a_body_is_checked_alike_in_every_encoding(encoding, text, field):
    with pytest.raises(RequestError) as caught:
        parse(text.encode(encoding), CompletionBody)
    assert caught.value.field == field


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_batch_item_in_utf8_keeps_the_clients_bytes(encoding):
    body = '{ "prompt":"é", "external_reference":1.10}'
    submit = bytearray(f'{{"requests": [{body}]}}', encoding)
    (item,) = read_items(submit, QueueSettings())
    assert (item.body, item.reference) == (body.encode(), b"1.10")


def test_a_large_body_is_repaired_or_refused_as_a_small_one_is():
    text = "a" * (2 << 20)
    assert parse(f'["{text}\\ud83d"]'.encode(), list[str]) == [text + "\ufffd"]
    assert parse(f'["{text}"]'.encode("utf-16"), list[str]) == [text]
    with pytest.raises(RequestError, match="not valid JSON: Extra data"):
        parse(f'["{text}"]x'.encode(), list[str])
