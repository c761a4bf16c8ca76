"""An operator with a laptop and the three machines of `deploy/ray/machines.yaml`."""

import json
import os
import re
import shlex
import sys
from contextlib import contextmanager

import yaml

from tests.support.hosts import HOME, Network, find_sshd
from tests.support.http import wait_for
from tests.support.needs import need, need_program
from tests.support.paths import ROOT

# The last three are those of the launch file.
ADDRESSES = {"laptop": "10.0.0.9", "head": "10.0.0.1", "first": "10.0.0.2", "second": "10.0.0.3"}
CHECKOUT, LAUNCH, FILE = (f"{HOME}/{name}" for name in ("baton", "machines.yaml", "cluster.yaml"))
URL, HUB, TOKEN = "http://10.0.0.1:8000", "http://10.0.0.9:8080", "hf_only_on_the_laptop"


class Operator:
    def __init__(self, hosts):
        self.hosts, self.laptop, self.key = hosts, hosts["laptop"], ""
        self.file = yaml.safe_load((ROOT / "deploy/small-3-nodes.yaml").read_text())

    def run(self, command, *flags, status=0):
        (self.laptop.home / "cluster.yaml").write_text(json.dumps(self.file))
        words = shlex.join(["baton", command, FILE, "--on", LAUNCH, *flags])
        return self.laptop.run(f"HF_TOKEN={TOKEN} {words}", CHECKOUT, status)

    def ray(self, command, *words):
        flags = {"up": ["--yes", "--disable-usage-stats"], "down": ["--yes"]}.get(command, [])
        return self.laptop.run(shlex.join(["ray", command, *flags, LAUNCH, *words]), CHECKOUT)

    def call(self, url, body=None, key=None):
        words = ["curl", "-sS", "-m", "300", "-w", r"\n%{http_code}\n%{header_json}", url]
        words += ["-H", f"authorization: Bearer {self.key if key is None else key}"]
        words += ["-d", json.dumps(body)] if body else []
        found = re.fullmatch(
            r"(?s)(.*)\n(\d{3})\n(.*)", self.laptop.run(shlex.join(words), status=None)
        )
        return int(found[2]), json.loads(found[3]), found[1]

    def status(self, url=URL):
        code, _, body = self.call(f"{url}/admin/status")
        return json.loads(body) if code == 200 else {"workers": []}

    def workers(self, url=URL):
        return {worker["role"]: worker for worker in self.status(url)["workers"]}

    def chat(self, text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 12, "temperature": 0}
        code, headers, reply = self.call(f"{URL}/v1/chat/completions", body)
        assert code == 200, reply
        return headers, json.loads(reply)["choices"][0]["message"]["content"]

    def shut_serve_down(self):
        self.hosts["head"].run("serve shutdown --yes")
        wait_for(lambda: self.call(f"{URL}/health")[0] == 0, 120)

    def check_out(self):
        """Makes the laptop's checkout a copy of the one under test."""
        skipped = "--exclude .git --exclude .venv --filter ':- .gitignore'"
        self.laptop.run(f"rsync -a --checksum --delete {skipped} . {CHECKOUT}", ROOT)
        self.adopt_checkout(2001)

    def adopt_checkout(self, year):
        launch = (self.laptop.home / "baton/deploy/ray/machines.yaml").read_text()
        as_root = launch.replace("ssh_user: ubuntu", "ssh_user: root")
        (self.laptop.home / "machines.yaml").write_text(as_root)
        # A checkout's files may be newer than the installation, and `make` would repeat it.
        self.laptop.run(f"find . -type f -exec touch -d {year}-01-01 {{}} +", CHECKOUT)

    def send_new_code(self, listing="~/.local/state/baton/head/machines.json"):
        """`listing` is Ray's file of the machines. It is read on the head, which may mount it."""
        (self.laptop.home / "baton/new.py").touch()
        launch = self.laptop.home / "machines.yaml"
        launch.write_text(launch.read_text().replace("upgrade 0", "upgrade 1"))
        self.ray("up", "--no-restart")
        wait_for(lambda: all((h.home / "baton/new.py").exists() for h in self.hosts.values()), 180)
        wait_for(lambda: self.hosts["head"].run(f"cat {listing}").count("up-to-date") == 3, 180)

    def downloaded(self):
        return json.loads(self.call(f"{HUB}/sent")[2])

    def runs_ray(self, name):
        return any(
            re.search("raylet|ray::|gcs_server|haproxy|monitor.py", c)
            for c in self.hosts[name].commands()
        )


@contextmanager
def new_operator(folder, code=ROOT):
    need(os.geteuid() == 0 and find_sshd(), "making hosts needs root and sshd")
    need(not ROOT.is_relative_to("/tmp"), "each host has its own /tmp, which would hide the code")
    for program in ("rsync", "ssh", "curl", "ip", "ss", "ps"):
        need_program(program)
    network = Network(folder, ADDRESSES, code)
    try:
        for host in network.hosts.values():
            # No package index can be reached, so `install.sh` must find all installed already.
            (host.home / "baton").mkdir()
            (host.home / "baton/.venv").symlink_to(sys.prefix)
            (host.home / ".bashrc").write_text(f"export HF_ENDPOINT={HUB}\n")
        operator = Operator(network.hosts)
        operator.check_out()
        yield operator
    finally:
        network.stop()
