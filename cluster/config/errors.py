"""The error for a bad key or value in the cluster file."""

from baton.errors import SetupError

KeyPath = tuple[object, ...]  # the keys and list indexes that lead to a value


class ConfigError(SetupError):
    """The message is `prefix`, the key's name, and then `problem`."""

    def __init__(self, key_path: KeyPath, problem: str, prefix: str = "") -> None:
        super().__init__(key_path, problem, prefix)
        self.key_path, self._problem, self._prefix = key_path, problem, prefix

    def __str__(self) -> str:
        return self.message_for(f"`{dotted(self.key_path)}`" if self.key_path else "the file")

    def message_for(self, name: str) -> str:
        if self._prefix:
            return f"{self._prefix} {name}. {self._problem}"
        return f"{name} {self._problem}"


def dotted(key_path: KeyPath) -> str:
    steps = (f"[{step}]" if type(step) is int else f".{step}" for step in key_path)
    return "".join(steps).removeprefix(".")
