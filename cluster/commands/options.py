"""The options that commands share, for finding a cluster or its database."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Option

from baton.errors import SetupError
from baton.specs import AccountName

Url = Annotated[str, Option(help="The cluster's URL.", envvar="BATON_URL")]
AskedUrl = Annotated[
    str | None, Option(help="Ask a cluster, in place of its database. Also BATON_URL.")
]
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


def check_account(name: str) -> None:
    try:
        msgspec.convert(name, AccountName)
    except (msgspec.ValidationError, UnicodeError):
        raise SetupError(
            "An account's name has up to 64 of A-Z, a-z, 0-9, `_`, `.` and `-`, and starts with "
            f"a letter or digit. {name[:40]!r} is not one."
        ) from None
