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

FLAGS = "--state-dir, --database or --config"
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

    def url_to_ask(self, url: str | None) -> str | None:
        """--url comes before these flags, and they come before BATON_URL."""
        return url or (None if self.are_given else os.environ.get("BATON_URL"))

    def resolve(self) -> Config:
        own = load_config(self.config) if self.config else Config(models=[])
        own.state_dir, own.database = self.state_dir or own.state_dir, self.database or own.database
        return own


def choose(flags: DatabaseFlags, url: str | None = None) -> Config:
    """The settings of the cluster that the user means. `url` is its address, if known."""
    config = flags.resolve()
    named = config.database_location
    if url:
        try:
            is_right = _uses(url, named)
        except SetupError as error:
            note(f"Cannot ask the cluster whether it uses this database. {error}")
        else:
            if is_right:
                return config
            raise _mismatch(url, named, "For another cluster, unset BATON_URL.")
    if flags.database:
        return config
    if running := _running_like(flags, config):
        return running
    return config if flags.are_given else _default(config)


def config_of_cluster(url: str) -> Config | None:
    """Offers the cluster each database that this machine knows of, and returns the one it uses."""
    known = [own for _, own in _running().values()]
    if (file := expand(_HEAD_FILE)).is_file():
        known.append(load_config(file))
    configs = *known, DatabaseFlags().resolve()
    return next((own for own in configs if _uses(url, own.database_location)), None)


@contextmanager
def opened(config: Config, *, may_create: bool = False) -> Iterator[Database]:
    found = config.database_location
    if not (is_postgres(found) or os.path.exists(found)):  # noqa: PTH110, since this never raises
        if not may_create:
            raise SetupError(f"There is no database at {found}. Give the cluster's {FLAGS}.")
        note(f"No cluster has used {found} yet. For one that is running, give its {FLAGS}.")
    with closing(open_database(found)) as database:
        try:
            yield database
        except Unavailable as error:
            raise SetupError(f"Cannot use the database {database.title}: {error.reason}.") from None


def _running_like(flags: DatabaseFlags, config: Config) -> Config | None:
    """Refuses if the user seems to have forgotten a flag of a running `baton serve`."""
    alike = {
        process: own
        for process, (theirs, own) in _running().items()
        if (not flags.config or (theirs.config and _is_same(flags.config, theirs.config)))
        and (not flags.state_dir or _is_same(config.state_folder, own.state_folder))
    }
    if not alike:
        return None
    named = config.database_location
    for own in alike.values():
        if _is_same(named, own.database_location):
            return own
    uses = (f"process {n} uses {title_of(own.database_location)}" for n, own in alike.items())
    raise SetupError(
        f"No running `baton serve` uses {title_of(named)}: {'; '.join(uses)}. Name the one that "
        "you mean with --database."
    )


def _default(config: Config) -> Config:
    """Takes a head's deployed file, and refuses if the cluster at its address is another."""
    url = DEFAULT_URL
    if (file := expand(_HEAD_FILE)).is_file():
        config = load_config(file)
        url = url_for(config.listen.host, config.listen.port)
    try:
        if _uses(url, config.database_location):
            return config
    except SetupError as error:  # no cluster is running there, unless it has only been busy
        if isinstance(error, TryAgain) and error.status:
            raise SetupError(
                f"Cannot ask the cluster at {url} for its database. {error} Give its {FLAGS}."
            ) from None
        return config
    raise _mismatch(url, config.database_location, "Or ask it with --url and an admin key.")


def _uses(url: str, location: str) -> bool:
    """Raises `SetupError` if the cluster does not say. It needs no key, as that may be lost."""
    fingerprint = "none"
    with closing(Database(location)) as database, suppress(Unavailable):
        fingerprint = fingerprint_of(database)
    reply = Client(url, timeout=_TIMEOUT_SECONDS).call(f"/admin/database?fingerprint={fingerprint}")
    if not (isinstance(reply, dict) and "fingerprint" in reply):
        raise SetupError("The server there is not a Baton cluster.")
    return reply["fingerprint"] == fingerprint


def _mismatch(url: str, location: str, advice: str) -> SetupError:
    """A server that this command cannot reach, as without its password, may be the right one."""
    if is_postgres(location):
        with closing(Database(location)) as database:
            try:
                fingerprint_of(database)
            except Unavailable as error:
                return SetupError(f"Cannot use the database {database.title}: {error.reason}.")
    return SetupError(
        f"A cluster is running at {url}, and does not use {title_of(location)}. Give its {FLAGS}; "
        f"for SQLite, run this on its machine. {advice}"
    )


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
