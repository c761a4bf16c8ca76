"""Replies of the admin routes for a cluster larger than a test could start."""

GIB = 1 << 30
KIMI = "@cf/moonshotai/kimi-k2.5"
DRAFTS = {
    "context": {"drafted": 500, "accepted": 200},
    "grammar": {"drafted": 0, "accepted": 0},
    "model": {"drafted": 3000, "accepted": 1980},
}


def worker(name, role, **changes):
    zeros = ("running", "waiting", "blocks_in_use", "blocks_cached", "failed_transfers")
    return (
        dict.fromkeys((*zeros, "kv_bytes_received", "kv_read_seconds"), 0)
        | {"id": name, "role": role, "group": role, "model": KIMI, "node": "10.0.0.1"}
        | {"state": "ready", "blocks_total": 65536, "block_bytes": 1 << 20, "tiers": {}}
        | {"gpu": None, "background": {"running": 0, "waiting": 0}}
        | changes
    )


def totals(*, output=0, prompts=0, cached=0, ttft=(0, 0, 0, 0), moved=0, drafts=None):
    """The buckets of `ttft` end at 0.1, 0.5 and 2 s."""
    return {
        "requests": {"completed": sum(ttft), "aborted": 0, "failed": 0, "refused": 0},
        "tokens": {"input": prompts, "cached_input": cached, "output": output},
        "drafts": drafts or {},
        "under_way": {"placed": 0, "unplaced": 0},
        "transfers": {"completed": 0, "failed": 2, "bytes": moved, "seconds": moved / GIB / 30},
        "ttft": {"bounds": [0.1, 0.5, 2], "counts": list(ttft), "sum": 0},
        "inter_token": {"bounds": [0.02, 0.04], "counts": [0, output, 0], "sum": 0},
    }


def _group(name, role, least, most, ready, **layout):
    shape = {"tp": 1, "dcp": 1, "dp": 1, "ep": 1, "device": "cuda"} | layout
    shape["draft"] = "lightseekorg/kimi-k2.5-eagle3-mla"
    return {
        "model": KIMI,
        "name": name,
        "role": role,
        "replicas": {"min": least, "max": most},
        "ready_replicas": ready,
    } | shape


def large_status():
    busy = {"running": 41, "waiting": 3, "blocks_in_use": 32768, "blocks_cached": 16384}
    busy |= {"kv_bytes_received": 900 * GIB, "kv_read_seconds": 30, "failed_transfers": 2}
    busy |= {"gpu": {"utilization": 0.42, "memory_used": 3 * GIB, "memory_total": 80 * GIB}}
    busy |= {"tiers": {"host": {"blocks_cached": 25, "blocks_total": 100}}}
    busy |= {"slots": {"in_use": 60, "cached": 40, "total": 200, "slot_bytes": 1 << 27}}
    busy |= {"drafted_tokens": 3500, "drafts": DRAFTS}
    return {
        "ready": True,
        "routers": 2,
        "failovers": 0,
        "moves": 0,
        "groups": [
            _group("prefill", "prefill", 1, 1, 1, tp=8, dcp=8),
            _group("decode", "decode", 1, 4, 1, dp=8, ep=8),
            _group("night", "decode", 0, 2, 0),
            _group("auto", "auto", 2, 2, 2),
        ],
        "workers": [
            worker("decode-k3x9a1bc.0", "decode", node="10.0.0.2", **busy),
            worker("decode-k3x9a1bc.1", "decode", state="draining"),
            worker("prefill-7hq2m0zd", "prefill"),
            worker("old-5t5t5t5t", "decode", group="old"),
            worker("auto-1a1a1a1a", "prefill", group="auto", role_changes=3),
            worker("auto-2b2b2b2b", "decode", group="auto", role_changes=0),
        ],
        "loading": [
            {"id": "decode-p0p0p0p0", "progress": 0.37, "error": None},
            {"id": "decode-e1e1e1e1", "progress": 0.1, "error": "<b>out of [red]memory\x1b[2J"},
        ],
        "totals": {
            KIMI: totals(
                output=9000,
                prompts=4000,
                cached=3000,
                ttft=(0, 10, 10, 0),
                moved=900 * GIB,
                drafts=DRAFTS,
            )
        },
    }


def large_queue():
    backlog = {"model": KIMI, "account": "acme", "requests": 1200, "oldest_seconds": 600}
    return {"paused": True, "undelivered_events": 0, "backlogs": [backlog]}


def large_usage():
    sums = {"requests": 60_000, "input_tokens": 900_000_000, "cached_tokens": 810_000_000}
    sums |= {"output_tokens": 20_000_000, "cost": "195", "saved": "405"}
    days = [{"day": f"2026-12-0{day}", "account": "acme", "model": KIMI} | sums for day in (1, 2)]
    return {"usage": days, "total": {"requests": 120_000, "cost": "390", "saved": "810"}}
