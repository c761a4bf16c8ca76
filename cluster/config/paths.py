"""Resolves the directories, chat templates and database that a cluster file names."""

import os
import re
from pathlib import Path

from cluster.config.draft import MTP, NO_DRAFT
from cluster.config.errors import ConfigError, KeyPath

# Text like this was meant for a database server. As a path, it would create an empty database.
_NO_PATH = re.compile(r"(host|dbname|user|service)=|\$|[^/]*[:@]|.*\0")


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


def locate_draft(source: str, folder: Path) -> str:
    """Makes a path absolute, and leaves a hub id or a keyword as it is."""
    path = folder / expand(source)
    exists = os.path.exists(path)  # noqa: PTH110, since this never raises
    return str(path.absolute()) if exists and source.lower() not in (MTP, NO_DRAFT) else source


def read_template(given: str, folder: Path, key_path: KeyPath) -> str:
    """`given` is either the chat template itself or its path."""
    if "{{" in given or "{%" in given:
        return given
    path = folder / expand(given)
    try:
        template = path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(key_path, f"names {path}, which cannot be read: {cause}.") from None
    if "messages" not in template or path.suffix == ".json":
        raise ConfigError(key_path, f"names {path}, which is not a chat template in Jinja.")
    return template


def locate_database(database: str, folder: Path) -> str:
    """Returns a libpq URL or a SQLite file's absolute path. Also accepts SQLAlchemy's URLs."""
    scheme, is_url, rest = database.strip().partition("://")
    kind = scheme.lower().partition("+")[0]
    if is_url and kind in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    path = rest.removeprefix("/") if is_url else database
    if (is_url and kind != "sqlite") or not path or _NO_PATH.match(path):
        raise ConfigError(("database",), "should be a postgresql:// URL, or a SQLite file's path.")
    return str((folder / expand(path)).absolute())
