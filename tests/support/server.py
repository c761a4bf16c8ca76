"""Runs the real `baton serve`."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from cluster.hardware.machine import reserve_ports
from tests.support.http import wait_for

BATON = str(Path(sys.executable).with_name("baton"))
# A tiny model computes a prompt sooner than it could be moved. With this TTFT target, it is moved.
PATIENT = 3600


def run_baton(*arguments, **options):
    command = [BATON, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


class Server:
    def __init__(self, folder, *arguments, command=(BATON,), env=None, host=None):
        self.port, self.grpc_port = reserve_ports(2)
        self.url = f"http://{host or '127.0.0.1'}:{self.port}"
        arguments += ("--host", host) if host else ()
        self.http = httpx.Client(base_url=self.url, timeout=400, trust_env=False)
        self.folder, self._output = folder, folder / "output.txt"
        flags = ["--port", self.port, "--grpc-port", self.grpc_port, "--state-dir", folder]
        if "--device" not in arguments:  # or a machine with a GPU would use that
            flags += ["--device", "cpu"]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "serve", *map(str, [*arguments, *flags])],
                stdout=output,
                stderr=output,
                cwd=folder,
                env=os.environ | (env or {}),
            )

    def __enter__(self):
        try:
            wait_for(lambda: "Ready at" in self.output or self.process.poll() is not None, 240)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait(60)

    @property
    def output(self):
        return self._output.read_text()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ask_each(self, question):
        """Each descendant's answer. One that ends meanwhile gives none."""
        answers = {}
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                answers[process] = question(process)
        return answers

    def titled(self, part):
        titles = self.ask_each(lambda process: " ".join(process.cmdline()))
        return [process for process, title in titles.items() if part in title]

    def routers(self):
        return self.titled(":baton:router")

    def sockets(self):
        found = self.ask_each(lambda process: process.net_connections("inet"))
        return [socket for own in found.values() for socket in own]

    def workers(self, role=None, model=None):
        found = self.http.get("/admin/status").json()["workers"]
        return [w for w in found if role in (None, w["role"]) and model in (None, w["model"])]

    def wait_until_drained(self):
        counts = ("running", "waiting", "blocks_in_use", "leases")
        wait_for(lambda: not any(worker[name] for worker in self.workers() for name in counts))


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
