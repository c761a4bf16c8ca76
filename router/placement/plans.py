"""Placement's input, the plan that it chooses, and the commands that carry a plan out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.deadlines import Deadline
from baton.hashing import reusable_blocks
from baton.messages import Prefetch, Submit
from router.placement.pins import NO_PIN, Pin
from router.placement.view import WorkerView


@dataclass(frozen=True)
class PlacementRequest:
    tokens: int
    hashes: Mapping[bytes, list[bytes]]  # the block hashes, by worker fingerprint
    home: str | None = None  # the session's last decode worker
    choices: int = 1
    is_background: bool = False
    pin: Pin = NO_PIN
    account: str = ""
    waited: float = 0.0  # since it arrived
    is_resumed: bool = False


class PrefixSource(Struct):
    """How a worker gets the prompt's cached prefix: from its own pool or tiers, or from a peer."""

    worker: WorkerView
    blocks: int
    seconds: float = 0.0  # until the blocks are in its KV pool
    is_in_pool: bool = True  # already, so a peer can lease the blocks at once
    holder: "PrefixSource | None" = None  # the peer that it pulls the blocks from


class Placement(Struct):
    decode: WorkerView
    prefix: PrefixSource  # of the worker that computes the prompt: `decode`, or a prefill worker
    deadline: Deadline | None = None  # for the first token
    handover: float = 0.0  # the seconds by which a prefill worker must be done before that

    @property
    def prefill(self) -> WorkerView | None:
        return None if self.prefix.worker is self.decode else self.prefix.worker

    def commands(self, submit: Submit) -> list[tuple[WorkerView, Submit | Prefetch]]:
        """Returns the commands in sending order. The decode worker's `Submit` comes last."""
        commands: list[tuple[WorkerView, Submit | Prefetch]] = []
        holder, submit = self.prefix.holder, replace(submit, deadline=self.deadline)
        source: dict[str, Any] = {"found_blocks": self.prefix.blocks}
        if holder:
            source["source"] = holder.worker.info.peer
        if holder and not holder.is_in_pool:
            source["promise"] = name = f"{submit.request}/prefetch"
            prefetch = Prefetch(
                request=name,
                root=submit.root,
                hashes=submit.hashes[: holder.blocks],
                is_background=submit.is_background,
            )
            commands.append((holder.worker, prefetch))
        if not self.prefill:
            return [*commands, (self.decode, replace(submit, **source))]
        info = self.prefill.info
        blocks = reusable_blocks(len(submit.tokens), bool(info.state_bytes))
        blocks, peer = max(blocks, self.prefix.blocks), info.peer
        for_decode = replace(submit, found_blocks=blocks, source=peer, promise=submit.request)
        deadline = self.deadline and self.deadline.shifted(-self.handover)
        for_prefill = replace(_prefill_only(submit, blocks), deadline=deadline, **source)
        return [*commands, (self.prefill, for_prefill), (self.decode, for_decode)]


def _prefill_only(submit: Submit, blocks: int) -> Submit:
    """Returns a prefill-only request, which computes the prompt's first `blocks` blocks."""
    return Submit(
        request=submit.request,
        tokens=submit.tokens[: blocks * BLOCK_TOKENS],
        root=submit.root,
        owner=submit.owner,
        hashes=submit.hashes[:blocks],
        images=[image for image in submit.images if image.start < blocks * BLOCK_TOKENS],
        max_tokens=0,
        shared_tokens=submit.shared_tokens,
        expects_keep=submit.expects_keep,
        found_blocks=blocks,
        is_background=submit.is_background,
    )
