"""How decode and auto workers spend their steps."""

from dataclasses import dataclass

from decode.drafter import ContextDrafter

DECODE_STEP_TOKENS = 1024  # on GPUs, where other workers take the long prompts


@dataclass
class DecodePolicy:
    """Every decode gets its token in every step. Prompts share what is left, in the order given.

    Beside running decodes, prompts get at most `mixed_prefill_tokens`, and less if those are slow.
    """

    step_tokens: int
    max_running: int
    max_queued: int
    backlog_pace: float = 0
    draft_tokens: int = 0
    generates: bool = True

    @property
    def mixed_prefill_tokens(self) -> int:
        return self.step_tokens // 2

    def drafter(self) -> ContextDrafter | None:
        return ContextDrafter(self.draft_tokens) if self.draft_tokens else None

    def pace(self, backlog: int) -> float:
        """Returns the least interval between steps, as a multiple of the shortest step.

        A step costs nearly as much for two decodes as for eight. So while two or more prompts
        queue for the same cores, fewer and fuller steps finish requests sooner.
        """
        return self.backlog_pace if backlog > 1 else 0

    def split_budget(self, pending: list[int]) -> list[int]:
        decodes = min(pending.count(1), self.step_tokens)
        budget = (
            min(self.mixed_prefill_tokens, self.step_tokens - decodes)
            if decodes
            else self.step_tokens
        )
        shares = []
        for tokens in pending:
            if tokens == 1:
                shares.append(min(1, decodes))
                decodes -= shares[-1]
            else:
                shares.append(min(tokens, budget))
                budget -= shares[-1]
        return shares


@dataclass
class AutoPolicy(DecodePolicy):
    """Has a prefill worker's long steps, but mixes only a decode worker's share with decodes.

    It never reads the worker's role, so a change of role leaves running requests as they are.
    """

    decode_step_tokens: int = DECODE_STEP_TOKENS

    @property
    def mixed_prefill_tokens(self) -> int:
        return min(self.step_tokens, self.decode_step_tokens) // 2
