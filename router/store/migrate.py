"""Opens a database, creating or migrating it first. One from a later release is rejected."""

import os
from pathlib import Path

from sqlalchemy import Connection, inspect

from baton.errors import SetupError
from router.store.database import Database, Unavailable

_SCRIPTS = Path(__file__).with_name("migrations")
_VERSION_TABLE = "baton_version"
_MIGRATION_LOCK = 0xBA70


def open_database(location: str) -> Database:
    database = Database(location)
    known = sorted(path.name[:4] for path in _SCRIPTS.glob("versions/[0-9]*.py"))
    try:
        if not database.is_postgres:
            _make_file(Path(location))
        with database.reading() as connection:
            version = _version(connection)
        if version not in (None, *known):
            raise SetupError(
                f"The database {database.title} has format {version}, from a later version of "
                f"Baton; this one knows up to {known[-1]}. It is untouched. Upgrade Baton."
            )
        if version != known[-1]:
            _upgrade(database)
    except Unavailable as error:
        raise SetupError(f"Cannot use the database {database.title}: {error.reason}.") from None
    return database


def _make_file(path: Path) -> None:
    """Creates the file readable by its owner only, since it holds prompts."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        raise SetupError(f"Cannot make the database {path}: {error.strerror}.") from None


def _version(connection: Connection) -> str | None:
    if not inspect(connection).has_table(_VERSION_TABLE):
        return None
    return connection.exec_driver_sql(f"SELECT version_num FROM {_VERSION_TABLE}").scalar()


def _upgrade(database: Database) -> None:
    """Migrates in one transaction under a lock, since several processes may start at once."""
    from alembic import command, config  # imported here, since most starts do not migrate

    settings = config.Config()
    settings.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
    if not database.is_postgres:
        with database.reading() as connection:  # so that readers never wait for a writer
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    with database.writing() as connection:
        if database.is_postgres:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        settings.attributes.update(connection=connection, version_table=_VERSION_TABLE)
        command.upgrade(settings, "head")
