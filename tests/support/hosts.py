"""Hosts on this machine, each with its own network, processes, /tmp and home, and an sshd.

`ray stop` kills by name, so it may only run on these. Their network leads nowhere else.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.http import wait_for
from tests.support.paths import ROOT

HOME = "/tmp/home"
_BOOT = """
set -e
mount --bind "$1/passwd" /etc/passwd
mount --bind "$1/hosts" /etc/hosts
mount --bind /dev/null /etc/resolv.conf
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mount --bind -o ro "$4" "$4"  # no host may change the tests' own Python environment
mount --bind "$1" /tmp
mkdir /run/sshd
hostname "$2"
ip link set lo up
"$3" -D -f /tmp/sshd_config -E /tmp/sshd.log &
touch /tmp/booted
wait
"""
_SSHD_CONFIG = f"""
HostKey {HOME}/.ssh/id_ed25519
StrictModes no
UsePAM no
UseDNS no
PasswordAuthentication no
"""


def find_sshd():
    return shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


class Host:
    def __init__(self, name, address, folder, key, code):
        self._imports = f"{code}:{code}/proto"
        self.name, self.address, self.home = name, address, folder / "home"
        shutil.copytree(key.parent, self.home / ".ssh")
        shutil.copy(key.with_suffix(".pub"), self.home / ".ssh/authorized_keys")
        folder.chmod(0o1777)
        users = Path("/etc/passwd").read_text().splitlines()
        others = [line for line in users if not line.startswith("root:")]
        (folder / "passwd").write_text("\n".join([f"root:*:0:0::{HOME}:/bin/bash", *others, ""]))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        (folder / "sshd_config").write_text(f"{_SSHD_CONFIG}SetEnv PYTHONPATH={self._imports}\n")
        spaces = ["--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc"]
        boot = ["bash", "-c", _BOOT, "boot", folder, name, find_sshd(), sys.prefix]
        command = ["unshare", *spaces, "--fork", "--kill-child", *boot]
        self._keeper = subprocess.Popen(command)
        wait_for(lambda: (folder / "booted").exists() or self._keeper.poll() is not None)
        (self.init,) = psutil.Process(self._keeper.pid).children()

    def start(self, script, cwd=HOME, **options):
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        spaces = ["--net", "--pid", "--mount", "--uts", "--ipc"]
        enter = ["nsenter", "--target", str(self.init.pid), *spaces]
        return subprocess.Popen(
            [*enter, "bash", "-c", f"cd {shlex.quote(str(cwd))} && {script}"],
            env={
                "HOME": HOME,
                "PATH": path,
                "USER": "root",
                "LANG": "C.UTF-8",
                "PYTHONPATH": self._imports,
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run(self, script, cwd=HOME, status=0, timeout=600):
        process = self.start(script, cwd)
        output, _ = process.communicate(timeout=timeout)
        assert status is None or process.returncode == status, output
        return output

    def commands(self):
        """Of the processes that were started over ssh."""
        return self.run("ps -e -o stat= -o args= | grep -v ^Z").splitlines()

    def processes(self, pattern):
        """Those whose command line matches, as this machine sees them."""
        found = []
        for process in self.init.children(recursive=True):
            with suppress(psutil.Error):
                if re.search(pattern, " ".join(process.cmdline())):
                    found.append(process)
        return found

    def stop(self):
        self.init.kill()
        self._keeper.wait()


class Network:
    """The first host has the bridge, and is the others' default route. It forwards nothing."""

    def __init__(self, folder, addresses, code=ROOT):
        """The hosts import from the checkout `code`, whichever one is installed."""
        self.hosts, key = {}, folder / "keys/id_ed25519"
        key.parent.mkdir()
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        try:
            for name, address in addresses.items():
                self.hosts[name] = Host(name, address, folder / name, key, code)
            self._wire(*self.hosts.values())
        except BaseException:
            self.stop()
            raise

    def _wire(self, hub, *others):
        hub.run(f"ip link add lan type bridge && ip address add {hub.address}/24 dev lan")
        hub.run("ip link set lan up")
        for host in others:
            ends = f"{host.name} netns {hub.init.pid} type veth peer eth0 netns {host.init.pid}"
            subprocess.run(["ip", "link", "add", *ends.split()], check=True)
            hub.run(f"ip link set {host.name} master lan up")
            host.run(f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
            host.run(f"ip route add default via {hub.address}")

    def stop(self):
        for host in self.hosts.values():
            host.stop()
