"""The verdicts of `baton verify` on a draft model, from a fake cluster's counters."""

from types import SimpleNamespace

import msgspec
import pytest

from cluster.checks.verify.drafts import check_drafts
from tests.support.statuses import KIMI, large_status, worker


class Cluster:
    """Each request adds `gain`, a (drafted, accepted) pair, to the draft model's counts."""

    name, context, is_admin = KIMI, 4096, True

    def __init__(self, gain, past=(0, 0)):
        self.gain, self.past, self.requests = gain, past, 0
        self.caller, self.groups = SimpleNamespace(ask=self.ask), large_status()["groups"]

    def chat(self, prompt, max_tokens):
        self.requests += 1

    def ask(self, path, shape):
        drafted, accepted = (
            n + self.requests * g for n, g in zip(self.past, self.gain, strict=True)
        )
        drafts = {
            "model": {"drafted": drafted, "accepted": accepted},
            "context": {"drafted": 100 * self.requests, "accepted": 90 * self.requests},
        }
        workers = [worker("decode-0", "decode", kernels="cpu", drafts=drafts)]
        return msgspec.convert({"groups": self.groups, "workers": workers}, shape)


@pytest.mark.parametrize(
    ("gain", "past", "outcome", "requests", "words"),
    [
        ((100, 60), (0, 0), "pass", 3, "180 of 300 from the model (60%), 270 of 300 from the con"),
        ((100, 60), (10**6, 0), "pass", 3, "180 of 300"),
        ((200, 10), (0, 0), "warn", 3, "not working"),
        ((10, 0), (0, 0), "warn", 3, "0 of 30 from the model"),
        ((1, 0), (60, 0), "warn", 8, "Since the workers started, the tokens accepted were 0 of 68"),
        ((0, 0), (1000, 700), "pass", 8, "700 of 1,000"),
        ((0, 0), (0, 0), "skip", 8, "too few"),
        ((5, 0), (0, 0), "warn", 5, "0 of 25"),
        ((3, 0), (0, 0), "skip", 8, "0 of 24"),
        ((1, 1), (0, 0), "skip", 8, "8 of 8"),
    ],
)
def test_a_verdict_needs_enough_tokens_from_the_draft_model(gain, past, outcome, requests, words):
    (finding,) = check_drafts(cluster := Cluster(gain, past))
    assert (finding.outcome, cluster.requests) == (outcome, requests)
    assert words in finding.detail


def test_a_model_without_a_draft_gets_no_requests():
    cluster = Cluster((100, 0))
    cluster.groups = [group | {"draft": None} for group in cluster.groups]
    (finding,) = check_drafts(cluster)
    assert (finding.outcome, cluster.requests) == ("skip", 0)
