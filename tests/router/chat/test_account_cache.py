import tracemalloc
from functools import partial

from router.chat.account_cache import AccountCache, deep_size


def test_results_count_by_their_size_and_keys_and_salts_are_not_kept():
    cache = AccountCache(1 << 20)
    tracemalloc.start()
    try:
        for n in range(1000):
            view = cache.for_account(f"account{n % 100}\0{n:010000}")
            view.get(f"{n:010000}", lambda n=n: {"nested": [f"{n:05000}"]})
        assert tracemalloc.get_traced_memory()[0] < 1.1 * (1 << 20)
    finally:
        tracemalloc.stop()


def test_one_account_cannot_flush_anothers_entries_or_see_them():
    cache = AccountCache(1 << 20)
    assert cache.for_account("a").get("key", lambda: "first") == "first"
    for n in range(3000):
        assert cache.for_account(f"b\0{n}").get("key", partial(int, n)) == n
    assert cache.for_account("a").get("key", lambda: "again") == "first"
    assert cache.for_account("a\0salt").get("key", lambda: "own") == "own"
    assert cache.for_account("b\0" + "0").get("key", lambda: "evicted") == "evicted"


def test_a_size_has_keys_and_cycles_once():
    value = {"k" * 10_000: []}
    value["self"] = value
    assert 10_000 < deep_size(value) < 11_000


def test_entries_without_a_hit_go_after_some_requests_however_many_entries_those_have():
    def misses(*texts):
        view, missed = cache.for_account("a"), []
        for text in texts:
            view.get(text, lambda text=text: missed.append(text))
        return missed

    cache, history = AccountCache(1 << 30, patience=2), [f"message {n}" for n in range(100)]
    assert misses(*history) == history
    assert misses("once") + misses("twice") == ["once", "twice"]
    assert misses(*history) == []
    for number in range(3):
        misses(f"other {number}")
    assert misses(*history, "once", "twice") == ["once", "twice"]
