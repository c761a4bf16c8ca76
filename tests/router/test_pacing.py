import pytest

from router.errors import RequestError
from router.pacing import BYTES_PER_SECOND, FREE_BYTES, Pacer

A_MINUTE = FREE_BYTES + 60 * BYTES_PER_SECOND


async def test_large_bodies_are_spaced_out_only_beside_another_account():
    pacer = Pacer()
    for _ in range(3):
        pacer.see("large")
        await pacer.wait("large", A_MINUTE)
    for account, size in (("other", A_MINUTE // 100), ("large", FREE_BYTES), ("large", A_MINUTE)):
        pacer.see(account)
        await pacer.wait(account, size)
    with pytest.raises(RequestError, match="too fast") as refusal:
        await pacer.wait("large", A_MINUTE)
    assert 50 < refusal.value.retry_after <= 60
    await pacer.wait("other")
