"""How a prefill worker spends its steps."""

from dataclasses import dataclass


@dataclass
class PrefillPolicy:
    """Prompts fill each step in the order of their deadlines, and nothing is sampled."""

    step_tokens: int
    max_running: int
    max_queued: int
    mixed_prefill_tokens: int = 0
    generates: bool = False

    def drafter(self) -> None:
        return None

    def pace(self, backlog: int) -> float:
        return 0

    def split_budget(self, pending: list[int]) -> list[int]:
        shares, budget = [], self.step_tokens
        for tokens in pending:
            shares.append(min(tokens, budget))
            budget -= shares[-1]
        return shares
