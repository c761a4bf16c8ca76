"""The answer to `baton --version`."""

from importlib.metadata import version


def print_release() -> None:
    print(f"baton {version('baton-serve')}")
