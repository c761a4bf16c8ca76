"""Asks a local cluster's HAProxy for its state, on a Unix socket that clients cannot fill."""

import csv
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ADMIN_SOCKET = "a.sock"  # Serve puts it in a folder named for the node


class Ingress(NamedTuple):
    routers: int  # that pass its health check
    requests: int  # whose replies it has not yet passed on in full


def probe_ingress(scratch: Path, seconds: float) -> Ingress | None:
    for path in scratch.glob(f"*/{ADMIN_SOCKET}"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(str(path))
            connection.sendall(b"show stat -1 4 -1\n")  # a row for each server
            with connection.makefile() as lines:
                rows = list(csv.DictReader(lines))
            up = sum(row["status"].startswith("UP") for row in rows)
            return Ingress(up, sum(int(row["scur"]) for row in rows))
    return None
