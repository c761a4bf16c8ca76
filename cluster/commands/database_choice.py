"""Chooses the database that a command opens, and refuses one that is not the intended cluster's.

A key in the wrong database leaves a cluster open, and a revocation there leaves a key working.
"""

import os
from argparse import ArgumentError, ArgumentParser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton.errors import SetupError
from cluster.client import DEFAULT_URL, Client, TryAgain, url_for
from cluster.config import Config, load_config
from cluster.config.paths import expand, locate_database
from cluster.output.printing import note
from router.store.database import Database, Unavailable, is_postgres, title_of
from router.store.fingerprint import fingerprint_of
from router.store.migrate import open_database

_FLAGS = "--state-dir, --database or --config"
_HEAD_FILE = "~/.baton/cluster.yaml"  # where `baton deploy --on` keeps the file that it applied
_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class DatabaseFlags:
    """The flags by which `baton serve` finds its database."""

    config: Path | None = None
    state_dir: str | None = None
    database: str | None = None

    @property
    def are_given(self) -> bool:
        return bool(self.config or self.state_dir or self.database)

    def resolve(self) -> Config:
        own = load_config(self.config) if self.config else Config(models=[])
        own.state_dir, own.database = self.state_dir or own.state_dir, self.database or own.database
        return own


@contextmanager
def opened(
    flags: DatabaseFlags, url: str | None = None, *, may_create: bool = False
) -> Iterator[Database]:
    """`url` is that of the cluster that the user means, if known."""
    found = _for_cluster_at(url, flags) if url else _for_this_machine(flags)
    if not (is_postgres(found) or os.path.exists(found)):  # noqa: PTH110, since this never raises
        if not may_create:
            raise SetupError(f"There is no database at {found}. Give the cluster's {_FLAGS}.")
        note(f"No cluster has used {found} yet. For one that is running, give its {_FLAGS}.")
    with closing(open_database(found)) as database:
        try:
            yield database
        except Unavailable as error:
            raise SetupError(f"Cannot use the database {database.title}: {error.reason}.") from None


def _for_cluster_at(url: str, flags: DatabaseFlags) -> str:
    """Without flags, offers the cluster each database that this machine knows of."""
    named = flags.resolve().database_location
    others = [] if flags.are_given else [*_head_files(), *(own for _, own in _running().values())]
    try:
        for location in dict.fromkeys([named, *(own.database_location for own in others)]):
            if _uses(url, location):
                return location
    except SetupError as error:
        if not flags.are_given:
            raise SetupError(
                f"Cannot ask the cluster that --url or BATON_URL names for its database. {error} "
                f"Give the cluster's {_FLAGS}."
            ) from None
        note(f"Cannot ask the cluster whether it uses this database. {error}")
        return _for_this_machine(flags)
    _explain_outage(named)
    raise SetupError(
        f"The cluster at {url} does not use {title_of(named)}. Give its {_FLAGS}; "
        "for SQLite, run this on its machine. For another cluster, unset BATON_URL or change --url."
    )


def _for_this_machine(flags: DatabaseFlags) -> str:
    """Looks for a cluster whose flags the user may have forgotten."""
    config = flags.resolve()
    named = config.database_location
    if flags.database:
        return named
    alike = {
        process: own.database_location
        for process, (theirs, own) in _running().items()
        if (not flags.config or (theirs.config and _is_same(flags.config, theirs.config)))
        and (not flags.state_dir or _is_same(config.state_folder, own.state_folder))
    }
    if any(_is_same(named, location) for location in alike.values()):
        return named
    if alike:
        uses = "; ".join(f"process {n} uses {title_of(location)}" for n, location in alike.items())
        raise SetupError(
            f"No running `baton serve` uses {title_of(named)}: {uses}. Name the one that you mean "
            "with --database."
        )
    if flags.are_given:
        return named
    url = DEFAULT_URL
    for head in _head_files():
        named, url = head.database_location, url_for(head.listen.host, head.listen.port)
    try:
        if _uses(url, named):
            return named
    except SetupError as error:  # no cluster is running there, unless it has only been busy
        if isinstance(error, TryAgain) and error.status:
            raise SetupError(
                f"Cannot ask the cluster at {url} for its database. {error} Give its {_FLAGS}."
            ) from None
        return named
    _explain_outage(named)
    raise SetupError(
        f"A cluster is running at {url}, and does not use {title_of(named)}. Give the {_FLAGS} "
        "of the cluster that you mean."
    )


def _uses(url: str, location: str) -> bool:
    """Raises `SetupError` if the cluster does not say. It needs no key, as that may be lost."""
    fingerprint = "none"
    with closing(Database(location)) as database, suppress(Unavailable):
        fingerprint = fingerprint_of(database)
    reply = Client(url, timeout=_TIMEOUT_SECONDS).call(f"/admin/database?fingerprint={fingerprint}")
    if not (isinstance(reply, dict) and "fingerprint" in reply):
        raise SetupError("The server there is not a Baton cluster.")
    return reply["fingerprint"] == fingerprint


def _explain_outage(location: str) -> None:
    """A server that this command cannot reach, as without its password, may be the right one."""
    if is_postgres(location):
        with closing(Database(location)) as database:
            try:
                fingerprint_of(database)
            except Unavailable as error:
                message = f"Cannot use the database {database.title}: {error.reason}."
                raise SetupError(message) from None


def _head_files() -> list[Config]:
    return [load_config(file)] if (file := expand(_HEAD_FILE)).is_file() else []


def _running() -> dict[int, tuple[DatabaseFlags, Config]]:
    """Each `baton serve` that has this user's default state directory, by its process id."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, SetupError, ArgumentError):
            if flags := _flags_of(process):
                found[process.pid] = flags, flags.resolve()
    return found


def _flags_of(process: psutil.Process) -> DatabaseFlags | None:
    words = process.cmdline()  # Python, the script, and its arguments
    if words[2:3] != ["serve"] or Path(words[1]).name != "baton":
        return None
    environment, folder = process.environ(), Path(process.cwd())
    if any(environment.get(name) != os.environ.get(name) for name in ("HOME", "XDG_STATE_HOME")):
        return None
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in ("--config", "--state-dir", "--database"):
        parser.add_argument(flag)
    given, _ = parser.parse_known_args(words[3:])
    database = given.database or environment.get("BATON_DATABASE")
    return DatabaseFlags(
        given.config and folder / given.config,
        given.state_dir and str(folder / expand(given.state_dir)),
        database and locate_database(database, folder),
    )


def _is_same(one: str | Path, other: str | Path) -> bool:
    return one == other or os.path.realpath(one) == os.path.realpath(other)
