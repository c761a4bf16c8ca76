from hypothesis import given
from hypothesis import strategies as st

from decode.policy import DecodePolicy


@given(st.lists(st.sampled_from([1, 1, 2, 40, 900]), max_size=40), st.integers(16, 512))
def test_decodes_come_first_within_the_budget(pending, budget):
    shares = DecodePolicy(budget, 64, 0).split_budget(pending)
    assert sum(shares) <= budget
    assert all(0 <= share <= tokens for share, tokens in zip(shares, pending, strict=True))
    served = sum(share for share, tokens in zip(shares, pending, strict=True) if tokens == 1)
    assert served == min(budget, pending.count(1))


def test_a_prompt_gets_a_whole_step_only_when_no_decode_is_running():
    policy = DecodePolicy(256, 64, 0)
    assert policy.split_budget([1000, 50]) == [256, 0]
    assert policy.split_budget([1000, 1]) == [128, 1]


def test_steps_are_paced_only_for_a_queue_of_prompts():
    assert [DecodePolicy(256, 64, 0, 12).pace(backlog) for backlog in range(4)] == [0, 0, 12, 12]
