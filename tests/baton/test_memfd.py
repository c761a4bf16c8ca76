import os
from pathlib import Path

import pytest

from baton.memfd import memfd_create


def test_it_works_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(memfd_create("notes"), "w+b", buffering=0) as file:
        file.write(b"kept")
        assert Path(f"/proc/self/fd/{file.fileno()}").read_bytes() == b"kept"
        assert not os.get_inheritable(file.fileno())


def test_a_refusal_is_an_error():
    with pytest.raises(OSError, match="Invalid argument"):
        memfd_create("n" * 300)
