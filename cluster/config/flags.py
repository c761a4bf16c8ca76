"""The flags of `baton serve`. They override the cluster file, and any file deployed later."""

from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from baton.errors import SetupError
from cluster.config import Config, parse_config
from cluster.config.errors import ConfigError

_NAMES = {
    "ttft": "ttft-target",
    "inter_token": "inter-token-target",
    "cors_origins": "cors-origin",
    "allowed_hosts": "allowed-host",
}


class Flags(Struct, frozen=True, kw_only=True):
    """Flag values by section of the cluster file. None means that the flag was not given."""

    cluster: dict[str, Any] = {}
    listen: dict[str, Any] = {}
    model: dict[str, Any] = {}
    targets: dict[str, Any] = {}
    group: dict[str, Any] = {}

    def apply(self, file: Config | dict[str, Any]) -> Config:
        raw = msgspec.to_builtins(file)
        raw |= _given(self.cluster)
        raw["listen"] = raw.get("listen", {}) | _given(self.listen)
        for model in raw["models"]:
            model |= _given(self.model)
            model["targets"] = model.get("targets", {}) | _given(self.targets)
            for group in model["groups"]:
                group |= _given(self.group)
        try:
            return parse_config(raw)
        except ConfigError as error:
            key = next(part for part in reversed(error.key_path) if isinstance(part, str))
            if any(key in _given(section) for section in msgspec.structs.astuple(self)):
                raise SetupError(error.message_for(_flag(key))) from None
            raise

    @property
    def names(self) -> list[str]:
        """The given flags that override a setting which a deploy could otherwise change."""
        names = "routers", "drain_seconds", "open", "cors_origins", "allowed_hosts"
        cluster = {name: (self.cluster | self.listen).get(name) for name in names}
        given = chain(*map(_given, (cluster, self.model, self.targets, self.group)))
        return list(map(_flag, given))


def _flag(key: str) -> str:
    return f"--{_NAMES.get(key, key).replace('_', '-')}"


def _given(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if value is not None}
