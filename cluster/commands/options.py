"""The options that commands share, for finding a cluster or its database."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from baton.errors import SetupError
from cluster.config import Config, load_config
from cluster.output.printing import note
from router.store.database import Database, Unavailable, is_postgres
from router.store.migrate import open_database

Url = Annotated[str, Option(help="The cluster's URL.", envvar="BATON_URL")]
ApiKey = Annotated[str | None, Option(help="Needed if keys exist.", envvar="BATON_API_KEY")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ClusterFile = Annotated[Path | None, Option(help="A cluster file, for its database.")]
LaunchFile = Annotated[
    Path | None, Option(help="A file that was given to `ray up`. Runs this on that cluster's head.")
]
Waits = Annotated[bool, Option(help="Wait for the nodes that `ray up` is still setting up.")]
StateDir = Annotated[
    str | None, Option(help="Holds the database.", show_default="~/.local/state/baton")
]
Location = Annotated[
    str | None,
    Option(
        help="A PostgreSQL URL, or a SQLite file.",
        envvar="BATON_DATABASE",
        show_default="baton.db in the state directory",
    ),
]


@contextmanager
def opened(
    file: Path | None, state_dir: str | None, location: str | None, *, may_create: bool = False
) -> Iterator[Database]:
    """Opens the database that `baton serve` would use with the same flags."""
    config = load_config(file) if file else Config(models=[])
    config.state_dir, config.database = state_dir or config.state_dir, location or config.database
    found = config.database_location
    if not (is_postgres(found) or os.path.exists(found)):  # noqa: PTH110, since this never raises
        flags = "--state-dir, --database or --config"
        if not may_create:
            raise SetupError(f"There is no database at {found}. Give the cluster's {flags}.")
        note(f"No cluster has used {found} yet. For one that is running, give its {flags}.")
    with closing(open_database(found)) as database:
        try:
            yield database
        except Unavailable as error:
            raise SetupError(f"Cannot use the database {database.title}: {error.reason}.") from None
