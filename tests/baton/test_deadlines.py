from itertools import accumulate, combinations

from hypothesis import given
from hypothesis import strategies as st

from baton.deadlines import QueuedPrompt, on_time

PROMPTS = st.lists(
    st.builds(QueuedPrompt, st.integers(1, 9), st.integers(0, 9), st.integers(0, 30), st.just(b"")),
    max_size=7,
)


def fit(prompts, start, stretch):
    ends = accumulate(prompt.seconds * stretch for prompt in prompts)
    return all(start + end <= prompt.limit for prompt, end in zip(prompts, ends, strict=True))


@given(PROMPTS, st.integers(0, 3), st.integers(1, 2))
def test_no_order_has_more_prompts_on_time(prompts, start, stretch):
    order = on_time(prompts, start, stretch)
    assert fit([prompts[index] for index in order], start, stretch)
    assert len(set(order)) == len(order)
    by_limit = sorted(prompts, key=lambda prompt: prompt.limit)
    assert not any(fit(more, start, stretch) for more in combinations(by_limit, len(order) + 1))


def test_a_short_turn_on_a_long_history_goes_first_unless_that_makes_another_late():
    turn = QueuedPrompt(1, due=2, limit=50, owner=b"")
    assert on_time([QueuedPrompt(5, 6, 6, b""), turn], 0) == [1, 0]
    assert on_time([QueuedPrompt(5, 5, 5, b""), turn], 0) == [0, 1]


def test_a_flood_of_short_prompts_makes_only_its_own_account_late():
    flood = [QueuedPrompt(1, 10, 10, b"flood")] * 20
    order = on_time([*flood, QueuedPrompt(4, 10, 10, b"other")], 0)
    assert order == [*range(6), 20]
