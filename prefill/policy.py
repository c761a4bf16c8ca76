"""How a prefill worker spends its steps."""

from dataclasses import dataclass

from baton.blocks import BLOCK_TOKENS


@dataclass
class PrefillPolicy:
    """The oldest prompt gets at least half of each step, so it cannot starve.

    The other half goes first to much shorter prompts, so that a long prompt does not block them.
    """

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
        shares = [0] * len(pending)
        if not pending:
            return shares
        # Whole blocks, because only those can be transferred.
        half = max(BLOCK_TOKENS, self.step_tokens // 2 // BLOCK_TOKENS * BLOCK_TOKENS)
        shares[0] = min(pending[0], half, self.step_tokens)
        budget = self.step_tokens - shares[0]
        # Only a much shorter prompt overtakes: splitting steps between equals delays both.
        short = [index for index, tokens in enumerate(pending) if tokens * 4 <= pending[0]]
        for index in (*sorted(short, key=pending.__getitem__), *range(len(pending))):
            extra = min(pending[index] - shares[index], budget)
            shares[index] += extra
            budget -= extra
        return shares
