from baton.directory import Listing
from router.fleet.loading import Loading


def test_a_long_load_stays_listed_and_what_dead_replicas_left_does_not():
    loading, killed, failed = Loading(), Listing("killed", 0.5), Listing("failed", error="Full.")
    assert loading.update([Listing("slow", 0.1), killed, failed], 0) == []
    assert loading.update([Listing("slow", 0.2), killed, failed], 1800) == ["failed"]
    assert loading.update([Listing("slow", 0.2), killed], 3700) == ["killed"]
    assert loading.listings == [Listing("slow", 0.2)]
