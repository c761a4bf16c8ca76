"""What a request asks of placement, the plan that it gets, and the orders that carry that out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton.hashing import reusable_blocks
from baton.messages import Prefetch, Submit
from baton.specs import BLOCK_TOKENS
from router.placement.pins import NO_PIN, Pin
from router.placement.view import WorkerView


@dataclass(frozen=True)
class Demand:
    tokens: int
    hashes: Mapping[bytes, list[bytes]]  # by the fingerprint that they were made for
    home: str | None = None  # the session's last decode worker
    choices: int = 1
    is_background: bool = False
    pin: Pin = NO_PIN


class Supply(Struct):
    """How a worker comes by the leading blocks that it need not compute."""

    worker: WorkerView
    blocks: int
    seconds: float = 0.0  # until they are in its pool
    is_at_hand: bool = True  # in its pool already, so that a peer can lease them at once
    holder: "Supply | None" = None  # the peer that it fetches them from


class Placement(Struct):
    decode: WorkerView
    supply: Supply  # of the worker that computes the prompt: `decode`, or a prefill worker

    @property
    def prefill(self) -> WorkerView | None:
        return None if self.supply.worker is self.decode else self.supply.worker

    def orders(self, submit: Submit) -> list[tuple[WorkerView, Submit | Prefetch]]:
        """The decode worker's comes last. A worker may get two, and must get them in this order."""
        orders: list[tuple[WorkerView, Submit | Prefetch]] = []
        holder = self.supply.holder
        sourced: dict[str, Any] = {"found_blocks": self.supply.blocks}
        if holder:
            sourced["source"] = holder.worker.info.peer
        if holder and not holder.is_at_hand:
            sourced["promise"] = name = f"{submit.request}/prefetch"
            prefetch = Prefetch(
                request=name,
                root=submit.root,
                hashes=submit.hashes[: holder.blocks],
                is_background=submit.is_background,
            )
            orders.append((holder.worker, prefetch))
        if not self.prefill:
            return [*orders, (self.decode, replace(submit, **sourced))]
        blocks, peer = reusable_blocks(len(submit.tokens)), self.prefill.info.peer
        handed = replace(submit, found_blocks=blocks, source=peer, promise=submit.request)
        computed = replace(_filling(submit, blocks), **sourced)
        return [*orders, (self.prefill, computed), (self.decode, handed)]


def _filling(submit: Submit, blocks: int) -> Submit:
    """Only fills the cache, with some of the prompt's whole blocks."""
    return Submit(
        request=submit.request,
        tokens=submit.tokens[: blocks * BLOCK_TOKENS],
        root=submit.root,
        owner=submit.owner,
        hashes=submit.hashes[:blocks],
        images=[image for image in submit.images if image.start < blocks * BLOCK_TOKENS],
        max_tokens=0,
        found_blocks=blocks,
        is_background=submit.is_background,
    )
