"""The flags of `baton serve`, which override the cluster file, and every file deployed later."""

from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from baton.errors import SetupError
from cluster.config import Config, parse_config
from cluster.config.errors import Mistake

_NAMES = {"ttft": "ttft-target", "inter_token": "inter-token-target"}


class Flags(Struct, frozen=True, kw_only=True):
    """By the section of the file that each goes in. None is a flag that was not given."""

    cluster: dict[str, Any] = {}
    listen: dict[str, Any] = {}
    model: dict[str, Any] = {}
    targets: dict[str, Any] = {}
    group: dict[str, Any] = {}

    def over(self, file: Config | dict[str, Any]) -> Config:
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
        except Mistake as mistake:
            key = str(mistake.place[-1])
            if any(key in _given(section) for section in msgspec.structs.astuple(self)):
                raise SetupError(mistake.about(_flag(key))) from None
            raise

    @property
    def names(self) -> list[str]:
        """Those that override what a deploy could change."""
        cluster = {"routers": self.cluster.get("routers"), "open": self.listen.get("open")}
        given = chain(*map(_given, (cluster, self.model, self.targets, self.group)))
        return list(map(_flag, given))


def _flag(key: str) -> str:
    return f"--{_NAMES.get(key, key).replace('_', '-')}"


def _given(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if value is not None}
