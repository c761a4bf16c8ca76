import pytest
import torch

from tests.support.kimi import oracle_logits


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")


@pytest.fixture
def check_greedy(kimi_and_oracle):
    """Compares the logprob of each greedy token in a completion with transformers'."""

    def check(tokens, reply):
        assert reply.status_code == 200, reply.text
        ours, tokens = reply.json()["choices"][0]["logprobs"]["token_logprobs"], list(tokens)
        assert len(ours) == 8
        for logprob in ours:
            best = oracle_logits(kimi_and_oracle[1], tokens)[-1].log_softmax(0).max(0)
            assert logprob == pytest.approx(float(best.values), abs=1e-3)
            tokens.append(int(best.indices))

    return check
