"""Chooses the nodes that routers run on, in a cluster of several machines. Pure."""

from urllib.parse import parse_qs, urlsplit

from baton.errors import SetupError
from baton.specs import GroupSpec
from cluster.config import Config
from cluster.hardware.nodes import Node, named
from cluster.hooks.node import HEAD
from router.store.database import is_postgres


def router_names(
    config: Config, groups: list[GroupSpec], nodes: list[Node], *, may_grow: bool
) -> list[str]:
    """Returns the names of the nodes. Each name gets `config.routers` routers."""
    check_router_nodes(config, nodes)
    others = {node.name for node in nodes if not node.is_head}
    if config.router_nodes:
        if not may_grow and (missing := set(config.router_nodes) - others - {HEAD}):
            raise SetupError(
                f"`router_nodes` has {min(missing)}, and no node of that name has joined. It can "
                f"have {', '.join([HEAD, *sorted(filter(None, others - {HEAD}))])}."
            )
        return list(dict.fromkeys(config.router_nodes))
    if why_only_the_head(config, nodes):
        return [HEAD]
    names: set[str] = set()
    # A router would keep a cloud's node from being released when its group scales to zero.
    for group in (group for group in groups if not group.may_sleep):
        if group.nodes is None:
            names |= others
        elif group.nodes in others or not named(nodes, group.nodes):
            names.add(group.nodes)
    return [HEAD, *sorted(names - {HEAD})]


def check_router_nodes(config: Config, nodes: list[Node]) -> None:
    if set(config.router_nodes) - {HEAD} and (reason := why_only_the_head(config, nodes)):
        raise SetupError(f"`router_nodes` can only have {HEAD}, since {reason}.")


def why_only_the_head(config: Config, nodes: list[Node]) -> str | None:
    """The answer stays the same until Ray is restarted, as Serve's settings must."""
    if not is_postgres(config.database_location):
        return "a SQLite database is a file on the head. Set `database` to a PostgreSQL URL"
    if _is_local(config.database_location):
        return "`database` is at the head's loopback address. Give one that all nodes can reach"
    if config.listen.host not in ("0.0.0.0", "::"):
        return f"other nodes cannot listen on {config.listen.host}. Set `listen.host` to 0.0.0.0"
    if not all(node.takes_routers for node in nodes):
        return "an earlier release of Baton started Ray. Restart it with `ray up`"
    return None


def _is_local(url: str) -> bool:
    """A URL without a host may still take one from libpq's environment variables."""
    try:
        parts = urlsplit(url)
    except ValueError:  # opening the database explains this
        return False
    host = parse_qs(parts.query).get("host", [parts.hostname or ""])[0]
    return host in ("localhost", "::1") or host.startswith(("127.", "/", "%2f"))
