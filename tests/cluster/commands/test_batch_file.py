import json

import pytest

from baton.errors import SetupError
from cluster.commands.batch.request_file import named_model, pack, read_entries
from router.api.workers_ai.items import read_items
from router.settings import QueueSettings

BODIES = [{"prompt": "é\u2028😀", "external_reference": "a"}, {"prompt": "b"}]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
        return read_entries(tmp_path / "in.jsonl")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n\r\n".join(LINES) + "\r\n \r\n",
        "\n\ufeff".join(LINES),
        json.dumps(BODIES, indent=2),
        json.dumps({"requests": BODIES}),
    ],
)
def test_each_encoding_and_layout_of_a_file_is_read(read, text, encoding):
    assert [json.loads(entry.body) for entry in read(text, encoding)] == BODIES


def test_each_run_of_lines_of_one_shape_becomes_a_batch_of_that_api(read):
    body = {"model": "m", "prompt": ["\ud83d"], "logprobs": 2}
    lines = [
        {"custom_id": "c", "url": "/v1/completions", "body": body},
        {"url": "/completions", "body": {}},
        {"custom_id": "d", "params": {"model": "m"}},
        {"prompt": "Hi"},
    ]
    entries = read("\n".join(map(json.dumps, lines)))
    assert named_model(entries) == "m"
    completions, messages, items = pack(entries, "other", 10, 1000, 1000)
    assert (completions.endpoint, messages.endpoint) == ("/v1/completions", "/v1/messages")
    assert list(map(json.loads, completions.body.splitlines())) == [
        {"custom_id": "c", "body": body | {"model": "other"}},
        {"custom_id": "line-2", "body": {"model": "other"}},
    ]
    requests = [{"custom_id": "d", "params": {"model": "other"}}]
    assert json.loads(messages.body) == {"requests": requests}
    assert (items.endpoint, json.loads(items.body)) == (None, {"requests": lines[3:]})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n", "no requests"),
        ('{}\n\n{"prompt": "a",}', "line 3, is not JSON.*column 16"),
        ('{}\n{"temperature": NaN}', "line 2.*NaN"),
        ('{}\n{"custom_id": 1e999}', "line 2, has a number that is too large"),
        ('{}\n"text"', "line 2, should be an object"),
        ('{}\n{"prompt": "é"}', "line 2, is not in UTF-8"),
        ('{"model": "a"}\n{"model": "b"}', "line 2, names the model 'b'"),
        ('{}\n{"url": "/v1/embeddings", "body": {}}', "line 2.*embeddings"),
        ('{"custom_id": "a", "body": {}}\n' * 2, "line 2, repeats the `custom_id` 'a' of .*line 1"),
        ('{}\n{"custom_id": 7, "params": {}}', "line 2, needs a `custom_id`"),
        ('{}\n{"prompt": "%s"}' % ("x" * 100), "line 2, is over the 100 bytes"),
    ],
)
def test_an_error_names_its_line(read, text, complaint):
    with pytest.raises(SetupError, match=complaint):
        entries = read(text, "latin-1")
        named_model(entries)
        pack(entries, "m", 10, 100, 100)


def test_a_table_of_digits_is_split_into_batches_that_the_router_takes(read):
    entries = read((json.dumps({"prompt": "1," * 100_000}) + "\n") * 45)
    packed = [part.body for part in pack(entries, "m", 100, 10 << 20, 0)]
    assert [len(read_items(bytearray(body), QueueSettings())) for body in packed] == [39, 6]


@pytest.mark.parametrize("max_bytes", range(32, 70))
def test_batches_keep_to_both_limits_and_to_the_order(read, max_bytes):
    bodies = [{"n": "x" * (number % 9)} for number in range(20)]
    entries = read("\n".join(map(json.dumps, bodies)))
    packed = [part.body for part in pack(entries, "m", 3, max_bytes, 0)]
    groups = [json.loads(body)["requests"] for body in packed]
    assert max(map(len, packed)) <= max_bytes and max(map(len, groups)) <= 3
    assert [body for group in groups for body in group] == bodies
