"""The cluster file: its schema, and errors that name the key at fault."""

import difflib
import io
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct, field
from msgspec.inspect import DictType, ListType, StructType, Type, UnionType, type_info
from yarl import URL

from baton.errors import SetupError
from baton.layout import Layout
from baton.specs import (
    AccountName,
    Bounds,
    Device,
    DType,
    Failover,
    Price,
    ResultShape,
    Role,
    SamplingOptions,
    Scaling,
    Targets,
)
from router.limits import MAX_BODY_BYTES
from router.settings import Days, Limits, QueueSettings, Webhook

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_GRPC_PORT = 9000
ACCELERATOR_MEMORY = {"H100": "80GiB", "H200": "140GiB"}
NODES_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$(?!\n)"  # a label's value, in Ray

LogLevel = Literal["info", "debug"]

_Port = Annotated[int, Meta(ge=1, le=65535)]
_Ranks = Annotated[int, Meta(ge=1, le=1024)]
_Text = Annotated[str, Meta(min_length=1)]
# What was meant for a server, and would make a new, empty file.
_NO_PATH = re.compile(r"(host|dbname|user|service)=|\$|[^/]*[:@]|.*\0")
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b)?", re.IGNORECASE)


class Listen(Struct, kw_only=True):
    host: _Text = "127.0.0.1"
    port: _Port = 8000
    grpc_port: _Port | None = None
    open: bool = False


class Group(Struct, kw_only=True):
    role: Role
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")] | None = None
    replicas: Annotated[int, Meta(ge=0, le=1024)] | Bounds = 1
    accounts: list[AccountName] = []
    nodes: Annotated[str, Meta(pattern=NODES_PATTERN)] | None = None
    tp: _Ranks = 1
    dp: _Ranks = 1
    ep: _Ranks = 1
    device: Device | None = None
    accelerator: _Text | None = None
    accelerator_memory: str | int | None = None
    kv_memory: str | int | None = None
    kv_host_memory: str | int | None = None
    kv_disk: str | int | None = None
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    step_tokens: Annotated[int, Meta(ge=16, le=16_384)] | None = None
    max_running: Annotated[int, Meta(ge=1, le=4096)] | None = None
    max_queued: Annotated[int, Meta(ge=0)] | None = None
    transfer_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 30
    backlog_pace: Annotated[float, Meta(ge=0, le=100)] | None = None
    step_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 120
    drain_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 120

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.dp, self.ep)

    @property
    def fewest(self) -> int:
        """Replicas, while it is in use."""
        return self.replicas.awake if isinstance(self.replicas, Bounds) else self.replicas

    @property
    def most(self) -> int:
        return self.replicas.max if isinstance(self.replicas, Bounds) else self.replicas

    @property
    def ranks(self) -> int:
        return self.most * self.layout.ranks

    @property
    def runs_on(self) -> Device | None:
        return "cuda" if self.accelerator else self.device

    @property
    def local_gpu(self) -> bool:
        return self.device == "cuda" and not self.accelerator

    @property
    def accelerator_bytes(self) -> int:
        size = self.accelerator_memory or ACCELERATOR_MEMORY.get(self.accelerator or "")
        if size is None:
            raise SetupError(
                f"the accelerator {self.accelerator!r} needs an accelerator_memory; Baton knows "
                f"only that of {' and '.join(ACCELERATOR_MEMORY)}."
            )
        return parse_size(size, "accelerator_memory")


class _DefaultGroups(list[Group]):
    """Its type tells it from the same groups written out."""

    def __init__(self) -> None:
        super().__init__([Group(role="prefill"), Group(role="decode")])


class Model(Struct, kw_only=True):
    source: _Text
    name: _Text | None = None
    aliases: list[_Text] = []
    revision: _Text | None = None
    dtype: DType | Literal["auto"] = "auto"
    kv_dtype: Literal["auto", "fp8"] = "auto"
    max_context: Annotated[int, Meta(ge=2)] | None = None
    random_weights: bool = False
    image_hosts: list[_Text] = []
    result_shape: ResultShape = "chat"
    defaults: SamplingOptions = field(default_factory=SamplingOptions)
    targets: Targets = Targets()
    failover: Failover = Failover()
    scaling: Scaling = Scaling()
    price: Price | None = None
    groups: list[Group] = field(default_factory=_DefaultGroups)

    @property
    def title(self) -> str:
        return self.name or self.source

    @property
    def has_default_groups(self) -> bool:
        return isinstance(self.groups, _DefaultGroups)

    @property
    def device(self) -> Device | None:
        """A group that names none follows the others."""
        return next((g.runs_on for g in self.groups if g.replicas and g.runs_on), None)

    @property
    def accelerators(self) -> list[str]:
        return [group.accelerator for group in self.groups if group.replicas and group.accelerator]


class Config(Struct, kw_only=True):
    models: Annotated[list[Model], Meta(min_length=1)]
    listen: Listen = field(default_factory=Listen)
    routers: Annotated[int, Meta(ge=1, le=64)] = 1
    state_dir: _Text | None = None
    kv_disk_dir: _Text | None = None
    log_level: LogLevel = "info"
    database: _Text | None = None
    limits: Limits = Limits()
    accounts: dict[AccountName, Limits] = {}
    usage_days: Days = 90
    queue: QueueSettings = QueueSettings()
    webhooks: Annotated[list[Webhook], Meta(max_length=64)] = []

    @property
    def state_folder(self) -> Path:
        default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "baton")
        return expand(self.state_dir or str(default)).absolute()

    @property
    def disk_folder(self) -> Path:
        return expand(self.kv_disk_dir).absolute() if self.kv_disk_dir else self.state_folder

    @property
    def database_location(self) -> str:
        return (
            _locate(self.database, Path()) if self.database else str(self.state_folder / "baton.db")
        )


def _locate(database: str, folder: Path) -> str:
    """A URL as libpq takes it, or a file's absolute path. SQLAlchemy's spellings work too."""
    scheme, is_url, rest = database.strip().partition("://")
    kind = scheme.lower().partition("+")[0]
    if is_url and kind in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    path = rest.removeprefix("/") if is_url else database
    if (is_url and kind != "sqlite") or not path or _NO_PATH.match(path):
        raise SetupError("`database` should be a postgresql:// URL, or the path of a SQLite file.")
    return str((folder / expand(path)).absolute())


def parse_size(size: str | int, setting: str = "kv_memory") -> int:
    """512MiB and 512M are binary, as `free` and Docker have it; 512MB is decimal."""
    found = _SIZE.fullmatch(str(size).strip())
    if not found:
        raise SetupError(f"{setting} should be a size such as 512MiB or 2GiB, not {size!r}.")
    number, prefix, binary, suffix = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix and not binary else 1024) ** power)


def expand(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):  # no such user
        return Path(text)


def as_folder(path: Path) -> Path | None:
    try:
        return path if path.is_dir() else None
    except OSError:  # too long a name, or no permission
        return None


def load_config(path: Path) -> Config:
    """Folders in the file are relative to the file."""
    try:
        config = parse_config(yaml.load(io.BytesIO(path.read_bytes()), _Loader))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<file>", ', "at ").split())
        raise SetupError(f"{path} is not valid YAML: {reason}.") from None
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    for model in config.models:
        model.name = model.title
        if folder := as_folder(path.parent / expand(model.source)):
            model.source = str(folder)
    if config.state_dir:
        config.state_dir = str(path.parent / expand(config.state_dir))
    if config.kv_disk_dir:
        config.kv_disk_dir = str(path.parent / expand(config.kv_disk_dir))
    if config.database:
        config.database = _locate(config.database, path.parent)
    return config


def parse_config(raw: Any) -> Config:
    if not isinstance(raw, dict):
        raise SetupError("expected a mapping with the key `models`.")
    try:
        config = msgspec.convert(_known(raw, type_info(Config), ""), Config, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{str(error).replace('`$.', '`')}.") from None
    _refuse_repeats([n for m in config.models for n in (m.title, *m.aliases)], "model")
    for model in config.models:
        _refuse_repeats([group.name or group.role for group in model.groups], "group")
        if not any(group.role == "decode" and group.replicas for group in model.groups):
            raise SetupError(f"{model.title} needs at least one decode replica.")
        for group in model.groups:
            for setting in ("kv_memory", "kv_host_memory", "kv_disk"):
                parse_size(getattr(group, setting) or 0, setting)
        _check_devices(model)
        _check_budget(model)
    if config.database:
        _locate(config.database, Path())
    _check_queue(config.queue)
    _check_webhooks(config.webhooks)
    return config


def _check_queue(queue: QueueSettings) -> None:
    if not 1024 <= parse_size(queue.max_batch_size, "queue.max_batch_size") <= MAX_BODY_BYTES:
        raise SetupError(f"queue.max_batch_size should be from 1KiB to {MAX_BODY_BYTES >> 20}MiB.")
    if not 1024 <= parse_size(queue.max_queued_size, "queue.max_queued_size") <= 1 << 60:
        raise SetupError("queue.max_queued_size should be from 1KiB to an exbibyte.")


def _check_webhooks(webhooks: list[Webhook]) -> None:
    """No message has the URL, which may hold a token."""
    for index, webhook in enumerate(webhooks):
        try:
            url = URL(webhook.url)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise SetupError(f"`webhooks[{index}].url` should be an http:// or https:// URL.")
        if webhook.url in (other.url for other in webhooks[:index]):
            raise SetupError(f"`webhooks[{index}]` has the URL of an earlier one; list each once.")
        if bool(webhook.secret) == bool(webhook.secret_env):
            raise SetupError(f"`webhooks[{index}]` needs either `secret` or `secret_env`.")


def _check_budget(model: Model) -> None:
    least = sum(group.fewest * group.layout.ranks for group in model.groups)
    if least > (model.scaling.accelerators or least):
        raise SetupError(
            f"{model.title} has a `scaling.accelerators` of {model.scaling.accelerators}, and its "
            f"groups need {least} at their smallest, with one replica where `min` is 0."
        )


def _check_devices(model: Model) -> None:
    groups, name = [group for group in model.groups if group.replicas], model.title
    if any(group.accelerator and group.device == "cpu" for group in groups):
        raise SetupError(f"a group of {name} has both an `accelerator` and `device` cpu.")
    if any(group.accelerator_memory and not group.accelerator for group in groups):
        raise SetupError(f"a group of {name} has `accelerator_memory` and no `accelerator`.")
    if {"cpu", "cuda"} <= {group.runs_on for group in groups}:
        raise SetupError(
            f"the groups of {name} disagree on KV format, which differs between CPU and GPU. "
            "Give them all one `device`."
        )
    if 0 < len(model.accelerators) < len(groups):
        raise SetupError(
            f"the groups of {name} may disagree on KV format, which differs between CPU and GPU. "
            "Give `accelerator` to all of them or to none."
        )
    if model.kv_dtype == "fp8" and model.device == "cpu":
        raise SetupError(f"{name} has `kv_dtype` fp8, which needs `device` cuda, not cpu.")


def _known(value: Any, kind: Type, where: str) -> Any:
    """Refuses keys that the schema lacks, and drops those that were left empty."""
    if isinstance(kind, ListType) and isinstance(value, list):
        return [_known(item, kind.item_type, f"{where}[{i}]") for i, item in enumerate(value)]
    if isinstance(kind, DictType) and isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise SetupError(f"YAML reads a name under `{where}` as {odd[0]!r}. Put it in quotes.")
        own = ((k, {} if v is None else v) for k, v in value.items())
        return {k: _known(v, kind.value_type, f"{where}.{k}") for k, v in own}
    if isinstance(kind, UnionType):
        kind = next((each for each in kind.types if isinstance(each, StructType)), kind)
    if not (isinstance(kind, StructType) and isinstance(value, dict)):
        return value
    fields = {entry.name: entry.type for entry in kind.fields}
    prefix = f"{where}." if where else ""
    for key in value:
        if key not in fields:
            close = difflib.get_close_matches(str(key).lower(), fields, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Known keys: {', '.join(fields)}."
            raise SetupError(f"unknown key `{prefix}{key}`. {hint}")
    return {k: _known(v, fields[k], prefix + k) for k, v in value.items() if v is not None}


def _refuse_repeats(names: list[str], what: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise SetupError(f"the {what} name {name!r} is used twice; give each its own `name`.")


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last silently."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise SetupError(f"the key `{key.value}` is given again on line {line}.")
                seen.add(key.value)
        return node
