"""The socket on which a local cluster's head accepts deploys, one at a time.

The head sends its launch, reads a `Deploy`, and sends reports. The socket is in a folder that only
the cluster's user can enter.
"""

import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import json

from baton.errors import SetupError
from cluster.output.display import Report
from cluster.planning.launch import Deploy
from cluster.serve.rollout import Rollout


def accept_deploys(
    rollout: Rollout, on_listening: Callable[[], None], on_drain_seconds: Callable[[float], None]
) -> None:
    """Never returns. `on_drain_seconds` is told the longest setting that a router may have."""
    lock = threading.Lock()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(rollout.launch.socket))
        listener.listen()
        on_listening()
        while True:
            caller, _ = listener.accept()
            arguments = caller, rollout, lock, on_drain_seconds
            threading.Thread(target=_handle, args=arguments, daemon=True).start()


def _handle(
    caller: socket.socket,
    rollout: Rollout,
    lock: threading.Lock,
    on_drain_seconds: Callable[[float], None],
) -> None:
    with caller, caller.makefile("rb") as lines, suppress(SetupError):
        if not lock.acquire(blocking=False):
            _send(caller, Report(error="Another deploy is under way, or is rolling back."))
            return
        try:
            _send(caller, Report())
            _send(caller, rollout.launch)
            if not (line := lines.readline()):
                return
            deploy = json.decode(line, type=Deploy)
            on_drain_seconds(max(x.launch.settings.drain_seconds for x in (rollout, deploy)))
            outcome = _roll(deploy, caller, rollout)
            on_drain_seconds(rollout.launch.settings.drain_seconds)
        finally:
            lock.release()
        _send(caller, outcome)


def _roll(deploy: Deploy, caller: socket.socket, rollout: Rollout) -> Report:
    try:
        rollout.roll(deploy.launch, partial(_send, caller), allows_downtime=deploy.allows_downtime)
    except SetupError as error:
        return Report(error=str(error))
    except Exception as error:
        traceback.print_exc()
        return Report(error=f"The deploy stopped halfway: {error!r}. Run it again.")
    return Report(ready=True)


def _send(caller: socket.socket, message: object) -> None:
    try:
        caller.sendall(json.encode(message) + b"\n")
    except OSError:
        raise SetupError("The deploy was interrupted.") from None
