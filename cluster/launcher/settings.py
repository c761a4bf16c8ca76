"""Builds a `Launch` from the cluster file, and refuses to expose a cluster that has no API key."""

import base64
import ipaddress
import os
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from baton.errors import SetupError
from baton.specs import GroupSpec
from cluster.config import DEFAULT_GRPC_PORT, Config
from cluster.config.sizes import parse_size
from cluster.hooks import LEVEL_VARIABLE
from cluster.planning.launch import Launch
from router.accounts.keys import is_open, list_keys
from router.admin.actors import LocalUser
from router.admin.keys import KeyOrder, create_key
from router.settings import Settings, Webhook
from router.store.database import is_postgres
from router.store.migrate import open_database

_SECRET_BYTES = 24  # the least that Standard Webhooks allows


def build_launch(config: Config, groups: list[GroupSpec], host: str) -> Launch:
    """Fills in what the cluster file determines. The caller adds what it knows of the machines."""
    return Launch(
        host=host,
        port=config.listen.port,
        grpc_port=config.listen.grpc_port or DEFAULT_GRPC_PORT,
        routers=config.routers,
        groups=groups,
        settings=router_settings(config, host),
        fixed=_fixed_settings(config),
    )


def changes_needing_restart(running: Launch, config: Config) -> str:
    """Lists the changed keys that a rolling update cannot apply. Empty if there are none."""
    wanted = _fixed_settings(config)
    return ", ".join(f"`{key}`" for key, value in running.fixed.items() if wanted[key] != value)


def _fixed_settings(config: Config) -> dict[str, str]:
    listen = {f"listen.{key}": getattr(config.listen, key) for key in ("host", "port", "grpc_port")}
    database = config.database_location
    others = {
        "state_dir": config.state_folder.resolve(),
        "database": database if is_postgres(database) else Path(database).resolve(),
        "log_level": config.log_level,
    }
    return {name: str(value) for name, value in (listen | others).items()}


def router_settings(config: Config, host: str) -> Settings:
    """`host` is an IP address, not a host name."""
    sizes = ("max_batch_size", "max_queued_size", "max_file_size", "max_stored_size")
    return Settings(
        database=config.database_location,
        is_loopback=ipaddress.ip_address(host).is_loopback,
        is_open=config.listen.open,
        cors_origins=config.listen.cors_origins,
        allowed_hosts=[config.listen.host, *config.listen.allowed_hosts],
        memory=parse_size(config.router_memory, "router_memory"),
        drain_seconds=config.drain_seconds,
        limits=config.limits,
        account_limits=config.accounts,
        usage_days=config.usage_days,
        queue=replace(config.queue, **{n: parse_size(getattr(config.queue, n)) for n in sizes}),
        responses=replace(config.responses, max_size=parse_size(config.responses.max_size)),
        webhooks=[_with_secret(each, f"webhooks[{i}]") for i, each in enumerate(config.webhooks)],
    )


def prepare_database(settings: Settings) -> bool:
    """Creates or migrates the database. Returns whether requests will need a key."""
    with closing(open_database(settings.database)) as database, database.reading() as connection:
        keys = list_keys(connection)
    has_active_key = any(key.status(time.time()) == "active" for key in keys)
    if not (has_active_key or settings.is_loopback or settings.is_open):
        raise SetupError(
            f"Other machines could reach this cluster, and {database.title} has no API key that is "
            "valid. Make one with `baton keys create` and the same --state-dir, --database or "
            "--config, or let anyone in with --open (`listen.open`)."
        )
    return not is_open(settings, keys)


def router_environment(config: Config, last: dict[str, str]) -> dict[str, str]:
    """A deploy without OTEL_ variables keeps the `last` ones, so it cannot stop telemetry."""
    own = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    return (own or last) | {LEVEL_VARIABLE: config.log_level.upper()}


def first_key(settings: Settings) -> str | None:
    """Creates an admin key, if the cluster needs one and has never had any."""
    with closing(open_database(settings.database)) as database, database.writing() as connection:
        if settings.is_loopback or settings.is_open or list_keys(connection):
            return None
        order = KeyOrder(name="first deploy", admin=True)
        return create_key(connection, LocalUser(), order, time.time()).key


def _with_secret(webhook: Webhook, where: str) -> Webhook:
    secret = webhook.secret or os.environ.get(webhook.secret_env or "")
    if not secret:
        raise SetupError(f"{where} takes its secret from {webhook.secret_env}, which is not set.")
    encoded = secret.strip().removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SECRET_BYTES:
        raise SetupError(
            f"The secret of {where} should be {_SECRET_BYTES} or more bytes in base64, as from "
            "`openssl rand -base64 32`, with or without whsec_ before them."
        )
    return replace(webhook, secret=base64.b64encode(key).decode(), secret_env=None)
