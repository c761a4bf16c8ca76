"""How a decode worker spends its steps."""

from dataclasses import dataclass

from decode.drafter import ContextDrafter


@dataclass
class DecodePolicy:
    """Every decode gets its token in every step. Prompts share what is left, oldest first.

    Beside running decodes, prompts get only `short_tail` tokens, which bounds inter-token latency.
    """

    step_tokens: int
    max_running: int
    max_queued: int
    backlog_pace: float = 0
    draft_tokens: int = 0
    generates: bool = True

    @property
    def short_tail(self) -> int:
        return self.step_tokens // 2

    def drafter(self) -> ContextDrafter | None:
        return ContextDrafter(self.draft_tokens) if self.draft_tokens else None

    def pace(self, backlog: int) -> float:
        """A step costs nearly as much for two decodes as for eight.

        So while prompts queue for the same cores, fewer and fuller steps finish requests sooner.
        A single prompt does not count as a queue, and does not slow the decodes.
        """
        return self.backlog_pace if backlog > 1 else 0

    def split_budget(self, pending: list[int]) -> list[int]:
        decodes = min(pending.count(1), self.step_tokens)
        budget = min(self.short_tail, self.step_tokens - decodes) if decodes else self.step_tokens
        shares = []
        for tokens in pending:
            if tokens == 1:
                shares.append(min(1, decodes))
                decodes -= shares[-1]
            else:
                shares.append(min(tokens, budget))
                budget -= shares[-1]
        return shares
