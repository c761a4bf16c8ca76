"""Files that live in memory, and so work on a full disk."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memfd_create(name: str) -> int:
    """Calls libc, since conda's Python is built for an older one and has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
