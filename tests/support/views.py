from msgspec.structs import replace

from baton.messages import Load, Peer, WorkerInfo
from baton.rates import Rates
from router.placement.view import WorkerView

# Like SmolLM2's on two cores.
RATES = Rates(0.01, 2e-3, 1e-6, 2e-3, 5e-7, 2e-3, 2e-4, 5e-5, 4e-4, 5e-7, 1e-6)


def view(
    name, holds=(), blocks=1000, fingerprint=b"f", rates=None, tiers=None, lockstep="", **load
):
    """A prefill worker if `name` begins with p, and auto if with a. Its rates are from time 0."""
    tiers = tiers or {}
    info = WorkerInfo(
        peer=Peer(name, "", ""),
        model="m",
        group="g",
        role={"p": "prefill", "a": "auto"}.get(name[0], "decode"),
        pid=0,
        shard_pids=[0],
        kernels="",
        fingerprint=fingerprint,
        block_bytes=360 << 10,
        blocks_total=blocks,
        tier_blocks=dict.fromkeys(tiers, 10_000),
        max_running=64,
        step_tokens=256,
        mixed_prefill_tokens=128,
        lockstep=lockstep,
    )
    load = Load(rates=replace(RATES, **rates or {}), **{"running": load.get("decodes", 0)} | load)
    held = {"device": set(holds)} | {tier: set(hashes) for tier, hashes in tiers.items()}
    return WorkerView(info, load, held, measured_at=0)
