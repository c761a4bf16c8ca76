"""New databases: SQLite files, and a PostgreSQL server of the tests' own."""

import atexit
import os
import pwd
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import closing
from functools import cache
from pathlib import Path

import psycopg

from cluster.hardware.machine import reserve_ports
from router.accounts.keys import create_key
from router.store.migrate import open_database
from tests.support.needs import need


@cache
def _template():
    folder = Path(tempfile.mkdtemp(prefix="baton-databases-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    open_database(str(folder / "template.db")).close()
    return folder / "template.db"


def fresh_sqlite():
    return str(shutil.copy(_template(), _template().with_name(f"{uuid.uuid4().hex}.db")))


def make_key(location, account, **options):
    with closing(open_database(location)) as database, database.writing() as connection:
        return create_key(connection, account, time.time(), **options)


def query(location, sql):
    with closing(open_database(location)) as database, database.reading() as connection:
        return connection.exec_driver_sql(sql).all()


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    need(found[-1], "PostgreSQL is not installed")
    return Path(found[-1]).parent


class Postgres:
    """Listens on loopback. PostgreSQL will not run as root, so under root it runs as `nobody`."""

    def __init__(self):
        self._bin, self.port = _programs(), reserve_ports(1)[0]
        self.folder, self._user = Path(tempfile.mkdtemp(prefix="baton-pg-", dir="/tmp")), None

    def __enter__(self):
        if os.geteuid() == 0:
            self._user = pwd.getpwnam("nobody").pw_uid
            os.chown(self.folder, self._user, -1)
        self._run("initdb", "--no-sync", "--auth=trust", "--username=baton", "--encoding=UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)  # it may be a mount point

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c shared_buffers=32MB"
        self._run("pg_ctl", "start", "--wait", "-o", options, "-l", self.folder / "log")

    def stop(self):
        """Stops as if it crashed, so the next start has to recover."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, name):
        return f"postgresql://baton@127.0.0.1:{self.port}/{name}"

    def empty(self):
        name = f"t{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def fresh(self):
        open_database(url := self.empty()).close()
        return url

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", self.folder / "data", *arguments]
        ended = subprocess.run(
            command, user=self._user, cwd=self.folder, capture_output=True, env={"LC_ALL": "C"}
        )
        assert ended.returncode == 0, ended.stderr.decode()
