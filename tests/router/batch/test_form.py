"""A form is read alike wherever its chunks end."""

import httpx
import pytest

from router.api.batches.form import Form

FIELDS = {"purpose": "batch", "expires_after[seconds]": "3600"}
DATA = b"\r\n--bound\r\n\r\n--boundar\r"


@pytest.mark.parametrize("place", range(3))
def test_no_field_is_seen_in_part_wherever_the_file_is(place):
    parts = [(name, (None, value)) for name, value in FIELDS.items()]
    parts.insert(place, ("file", ("in.jsonl", DATA)))
    kind = "multipart/form-data; boundary=boundary"
    body = httpx.Request("POST", "", files=parts, headers={"content-type": kind}).read()
    form = Form(kind)
    for byte in body:
        form.feed(bytes([byte]))
        assert form.fields.items() <= FIELDS.items()
    assert (form.fields, form.filename, form.data, form.is_whole) == (
        FIELDS,
        "in.jsonl",
        DATA,
        True,
    )
