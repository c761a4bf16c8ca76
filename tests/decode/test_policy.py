from hypothesis import given
from hypothesis import strategies as st

from decode.policy import AutoPolicy, DecodePolicy
from prefill.policy import PrefillPolicy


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


def test_beside_decodes_an_auto_worker_mixes_no_more_than_a_decode_worker():
    auto, decode = AutoPolicy(8192, 256, 0), DecodePolicy(1024, 256, 0)
    assert auto.split_budget([1, 9000, 1]) == decode.split_budget([1, 9000, 1]) == [1, 512, 1]
    assert AutoPolicy(256, 64, 0).mixed_prefill_tokens == 128


def test_without_decodes_an_auto_worker_steps_as_a_prefill_worker():
    shares = AutoPolicy(8192, 256, 0).split_budget([20_000, 100])
    assert shares == PrefillPolicy(8192, 256, 0).split_budget([20_000, 100])
    assert sum(shares) == 8192
