"""The process that runs Ray for a local cluster: `python -m cluster.launcher.head REPORT_FD`.

It reads a `Launch` from standard input. When that pipe closes, which it does however the launcher
dies, it ends every process under it. It watches Ray, and the launcher watches it.
"""

import logging
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from baton.errors import SetupError
from cluster.hooks.logs import LINE_FORMAT, log_to
from cluster.launcher.ingress import probe_ingress
from cluster.launcher.watchdog import CHECK_SECONDS, REPLACED_CHECKS, Part, Pulse, Watchdog
from cluster.output.display import Report
from cluster.planning.launch import Launch
from cluster.processes import adopt_orphans, kill_descendants
from cluster.routers import probe_routers

_PROBE_SECONDS = 10


class _Head:
    def __init__(self, launch: Launch, pipe: int) -> None:
        self._launch, self._watchdog, self._stage = launch, Watchdog(), "Starting Ray"
        self._pipe, self._lock = os.fdopen(pipe, "wb"), threading.Lock()
        self._find_processes: Callable[[], dict[str, int]] = dict
        os.set_inheritable(pipe, False)

    def run(self) -> None:
        threading.Thread(target=self._keep_checking, daemon=True).start()
        try:
            self._serve()
        except SetupError as error:
            self._send(Pulse(error=str(error)))
        except Exception as error:
            traceback.print_exc()
            self._send(Pulse(error=f"{self._stage} failed: {cause_of(error)}"))

    def _serve(self) -> None:
        # Imported late: it takes seconds, and the launcher may die meanwhile.
        from cluster.launcher import node
        from cluster.launcher.deploy_socket import accept_deploys
        from cluster.serve.rollout import Rollout, RolloutState

        self._find_processes = node.vital_processes
        node.start_node(self._launch)
        self._send(Pulse(processes=node.agent_processes()))
        node.await_agents()
        for part in node.vital_parts():
            self._watchdog.watch(part)
        self._report(Report(stage="Starting Ray Serve"))
        self._watchdog.watch(node.start_serve(self._launch.port))
        rollout = Rollout(RolloutState(self._launch))
        rollout.start(self._report)
        accept_deploys(rollout, self._on_ready, lambda s: self._send(Pulse(drain_seconds=s)))

    def _on_ready(self) -> None:
        scratch = Path(self._launch.scratch)

        def has_router() -> object:
            """A router on a full disk may have no socket."""
            if probe_routers(scratch, _PROBE_SECONDS):
                return True
            return (ingress := probe_ingress(scratch, _PROBE_SECONDS)) and ingress.routers

        for part in (
            Part("HAProxy", lambda: probe_ingress(scratch, _PROBE_SECONDS), REPLACED_CHECKS),
            Part("The router", has_router, REPLACED_CHECKS),
        ):
            self._watchdog.watch(part)
        self._send(Pulse(ready=True))

    def _keep_checking(self) -> None:
        while True:
            time.sleep(CHECK_SECONDS)
            self._send(Pulse(error=self._watchdog.check(), processes=self._find_processes()))

    def _report(self, report: Report) -> None:
        self._stage = report.stage
        self._send(Pulse(**asdict(report)))

    def _send(self, pulse: Pulse) -> None:
        with self._lock:
            self._pipe.write(msgspec.json.encode(pulse) + b"\n")
            self._pipe.flush()


def cause_of(error: Exception) -> str:
    """Ray's messages end with the cause, after a traceback. HAProxy's has it in an alert."""
    lines = str(error).strip().splitlines() or [repr(error)]
    alerts = [line for line in lines if "[ALERT]" in line and "FD limit" not in line]
    return f"HAProxy: {alerts[0].partition(' : ')[2]}" if alerts else lines[-1]


def main() -> None:
    adopt_orphans()
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    log_to(Path(launch.log))
    logging.basicConfig(format=LINE_FORMAT)
    threading.Thread(target=_end_with_launcher, args=(launch,), daemon=True).start()
    _Head(launch, int(sys.argv[1])).run()
    threading.Event().wait()


def _end_with_launcher(launch: Launch) -> None:
    sys.stdin.buffer.read()
    kill_descendants()
    shutil.rmtree(launch.scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
