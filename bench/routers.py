"""Baton's router against the real smg, on agent sessions: `python -m bench.routers PATH-TO-SMG`.

Baton has two workers. smg has two clusters of one such worker. All run throughout, so each side
bears the other's idle cost.
"""

import asyncio
import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from statistics import median

from bench.common.agents import filler_script, run_scripts
from bench.common.figures import percentile
from bench.common.launched import launched
from bench.common.load import Sample, Target, seconds_of, succeeded
from bench.simulator.profiles import PROFILES
from cluster.config import DEFAULT_MODEL
from cluster.hardware.machine import reserve_ports

_PROFILE, _WORKERS, _RATE, _ROUNDS = PROFILES["smollm-cpu"], 2, 2.0, 5
_AGENTS = replace(_PROFILE.agents, sessions=_PROFILE.agents.sessions * _WORKERS)
_TOKEN_BYTES = 23_040
# By default smg leaves a prefix's worker only at 64 requests, and so would use just one here.
_SMG_BALANCE = ["--balance-abs-threshold", "1", "--balance-rel-threshold", "1.1"]


def main() -> None:
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        clusters = (_cluster(count) for count in (_WORKERS, *[1] * _WORKERS))
        ours, *singles = threads.map(stack.enter_context, clusters)
        urls = {"baton": ours, "smg": stack.enter_context(_smg(sys.argv[1], singles))}
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in urls}
        for index in range(_ROUNDS):
            for name, url in urls.items():
                runs[name].append(_measure(name, url, f"routers/{index}"))
                print(name, runs[name][-1], file=sys.stderr, flush=True)
    for name, own in runs.items():
        columns = {key: [run[key] for run in own] for key in own[0]}
        cells = (f"{k} {median(v):.3g} ({min(v):.3g}-{max(v):.3g})" for k, v in columns.items())
        print(f"{name}: {', '.join(cells)}")


def _measure(name: str, url: str, seed: str) -> dict[str, float]:
    """Each server gets the same lengths and times, but other words, so that its caches are cold."""
    sessions = enumerate(_AGENTS.draw(seed, _RATE))
    scripts = [filler_script(s, n, _AGENTS.system_tokens, f"{name}/{seed}") for n, s in sessions]
    samples = asyncio.run(run_scripts(Target(url, model=DEFAULT_MODEL), scripts, 300))
    ttft, seconds = [sample.ttft for sample in succeeded(samples, name)], seconds_of(samples)
    cached = sum(s.usage["prompt_tokens_details"]["cached_tokens"] for s in samples)
    return {
        "hit rate": cached / _total(samples, "prompt_tokens"),
        "TTFT p50": median(ttft),
        "TTFT p90": percentile(ttft, 0.9) or 0,
        "tokens/s": _total(samples, "completion_tokens") / seconds,
    }


def _total(samples: list[Sample], key: str) -> int:
    return sum(sample.usage[key] for sample in samples)


@contextmanager
def _cluster(workers: int) -> Iterator[str]:
    memory, targets = _PROFILE.pool_tokens * _TOKEN_BYTES, _PROFILE.targets
    group = {"role": "decode", "replicas": workers, "threads": 1, "kv_memory": memory}
    wanted = {"ttft": targets.ttft, "inter_token": targets.inter_token}
    model = {"source": DEFAULT_MODEL, "targets": wanted, "groups": [group]}
    with launched(["--grpc-port", str(reserve_ports(1)[0])], model=model) as (_, url):
        yield url


@contextmanager
def _smg(program: str, workers: list[str]) -> Iterator[str]:
    port, metrics = map(str, reserve_ports(2))
    command = [program, "launch", "--policy", "cache_aware", *_SMG_BALANCE]
    command += ["--worker-urls", *workers]
    command += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            _await_workers(url := f"http://127.0.0.1:{port}", len(workers))
            yield url
        finally:
            process.kill()


def _await_workers(url: str, count: int) -> None:
    for _ in range(120):
        with suppress(OSError), urllib.request.urlopen(f"{url}/workers", timeout=5) as reply:
            if sum(worker["is_healthy"] for worker in json.load(reply)["workers"]) == count:
                return
        time.sleep(1)
    sys.exit("smg did not find its workers.")


if __name__ == "__main__":
    main()
