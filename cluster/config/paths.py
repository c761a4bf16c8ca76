"""Folders, templates and the database's location, as operators write them."""

import re
from pathlib import Path

from cluster.config.errors import Mistake, Place

# What was meant for a server, and would make a new, empty file.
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


def read_template(given: str, folder: Path, place: Place) -> str:
    """`given` is a chat template, or the path of one."""
    if "{{" in given or "{%" in given:
        return given
    path = folder / expand(given)
    try:
        template = path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise Mistake(place, f"names {path}, which cannot be read: {cause}.") from None
    if "messages" not in template or path.suffix == ".json":
        raise Mistake(place, f"names {path}, which is not a chat template in Jinja.")
    return template


def locate_database(database: str, folder: Path) -> str:
    """A URL as libpq takes it, or a file's absolute path. SQLAlchemy's spellings work too."""
    scheme, is_url, rest = database.strip().partition("://")
    kind = scheme.lower().partition("+")[0]
    if is_url and kind in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    path = rest.removeprefix("/") if is_url else database
    if (is_url and kind != "sqlite") or not path or _NO_PATH.match(path):
        raise Mistake(("database",), "should be a postgresql:// URL, or the path of a SQLite file.")
    return str((folder / expand(path)).absolute())
