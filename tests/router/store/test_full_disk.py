"""Opening a SQLite database whose disk is full."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count

import pytest

from cluster.launcher.settings import first_key, prepare_database
from router.accounts.keys import create_key, digest_of, keys_since, list_keys
from router.settings import Settings
from router.store.database import Database, Unavailable
from tests.integration.test_outages import filled, small_disk
from tests.support.databases import fresh_sqlite, make_key, query


@contextmanager
def without_inodes(folder):
    with suppress(OSError):
        for number in count():
            (folder / f"empty-{number}").touch()
    yield
    for file in folder.glob("empty-*"):
        file.unlink()


def copy_with_a_key(folder, has_crashed):
    """After a crash, the key is only in the log."""
    with closing(Database(source := fresh_sqlite())) as database:
        with database.writing() as connection:
            key = create_key(connection, "acme", time.time())
        if not has_crashed:
            database.close()
        for suffix in ("", "-wal") if has_crashed else ("",):
            shutil.copy(source + suffix, f"{folder}/baton.db{suffix}")
    return f"{folder}/baton.db", key


@pytest.mark.parametrize(
    ("full", "has_crashed"), [(filled, False), (filled, True), (without_inodes, False)]
)
async def test_a_process_starts_on_a_full_disk_and_writes_once_there_is_room(
    tmp_path, full, has_crashed
):
    with small_disk(tmp_path, "1m,nr_inodes=16"):
        location, key = copy_with_a_key(tmp_path, has_crashed)
        settings = Settings(database=location, is_loopback=False)
        with closing(Database(location)) as database:
            with full(tmp_path):
                assert prepare_database(settings)
                assert first_key(settings) is None
                _, (loaded,) = await database.read(keys_since, None)
                assert loaded.digest == digest_of(key)
                with pytest.raises(Unavailable, match="has a full disk"):
                    await database.write(create_key, "refused", 0, "x" * 100_000)
            await database.write(create_key, "later", time.time())
            make_key(location, "elsewhere")
            keys = await database.read(list_keys)
        assert [each.account for each in keys] == ["acme", "later", "elsewhere"]
        assert query(location, "PRAGMA integrity_check") == [("ok",)]


def test_readers_of_a_full_disk_take_turns(tmp_path):
    with small_disk(tmp_path, "1m"):
        location, _ = copy_with_a_key(tmp_path, has_crashed=False)
        with filled(tmp_path), ThreadPoolExecutor(6) as threads:
            found = threads.map(query, [location] * 30, ["SELECT account FROM keys"] * 30)
            assert list(found) == [[("acme",)]] * 30
