"""The forms of `expires_at`."""

import pytest

from router.admin.expiry import read_expiry
from router.errors import RequestError

NOW, LATER = 1_800_000_000, 1_896_048_000  # the second is 2030-01-31, at 0:00 UTC


@pytest.mark.parametrize(
    "given",
    [
        *("2030-01-31", " 2030-01-31 00:00", "2030-01-31t00:00:00z"),
        *("2030-01-31T00:00:00.000000000Z", "2030-01-30T19:00:00-05:00", LATER, str(LATER)),
    ],
)
def test_each_form_gives_the_same_moment(given):
    assert read_expiry(given, NOW) == LATER


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        *((text, "should be a time") for text in ("", "soon", "2030-02-30", "nan", "31/01/2030")),
        *((past, "in the past") for past in (0, 3600, NOW, "2020-01-01")),
        *((far, "not milliseconds") for far in (LATER * 1000, "inf")),
    ],
)
def test_a_wrong_expiry_is_explained(given, complaint):
    with pytest.raises(RequestError, match=complaint):
        read_expiry(given, NOW)
