"""Declares the fields of ctypes structures, which mirror those in `csrc`."""


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]
