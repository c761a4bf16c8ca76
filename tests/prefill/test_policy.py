from hypothesis import given
from hypothesis import strategies as st

from prefill.policy import PrefillPolicy


@given(st.lists(st.integers(1, 2000), max_size=8), st.integers(16, 512))
def test_a_step_is_filled_and_the_first_always_advances(pending, budget):
    shares = PrefillPolicy(budget, 8, 0).split_budget(pending)
    assert sum(shares) == min(budget, sum(pending))
    assert all(0 <= share <= tokens for share, tokens in zip(shares, pending, strict=True))
    assert not pending or shares[0] > 0


def test_prompts_keep_the_order_of_their_deadlines():
    assert PrefillPolicy(256, 8, 0).split_budget([96, 100_000, 16]) == [96, 160, 0]
