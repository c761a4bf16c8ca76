"""Tracks all descendants of this process, so that none survives a shutdown."""

import ctypes
import resource
import signal
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes this process's child, not init's."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    """A `preexec_fn` that makes the kernel kill the child when its parent dies.

    Do not move or rename it. Serve's controller outlives an upgrade, and has pickled its name.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def raise_open_files() -> int:
    """Raises the limit as far as this process may, and returns it. Children inherit it."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit


def kill_descendants() -> None:
    """Sends SIGKILL at once, because these processes have no state to save."""
    for _ in range(5):  # one may fork while the others are being killed
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
