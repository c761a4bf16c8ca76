"""Upgrades a running cluster of the last release to this checkout, as the manual says to."""

import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.batches import item
from tests.support.http import wait_for
from tests.support.paths import ROOT
from tests.support.ray_up import CHECKOUT, TOKEN, URL, new_operator

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1200)]

RELEASE, KERNELS = "0d9b204", "engine/kernels/cpu"
RUN, ITEMS = f"{URL}/client/v4/accounts/default/ai/run/tiny", 400
BODY = item("Hello there. " * 9)


def check_out_release(operator):
    checkout = operator.laptop.home / "baton"
    operator.laptop.run("find . -type f -delete", CHECKOUT)
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], cwd=checkout, input=archive.stdout, check=True)
    (checkout / "cluster/entry.py").write_text("from cluster.cli import main\n")  # as installed
    build = f"import runpy; runpy.run_path('{KERNELS}/build.py')['build']()"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True)
    operator.adopt_checkout(2000)
    install_kernels(operator, checkout)


def install_kernels(operator, checkout):
    """Does what `install.sh` would. Running workers keep the files that they have loaded."""
    for name in ("head", "first", "second"):
        folder = operator.hosts[name].home / "baton" / KERNELS / "lib"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(checkout / KERNELS / "lib", folder)


def limit_queue(operator, rate):
    flags = f"--url {URL} --api-key {operator.key} --items-per-second {rate}"
    operator.laptop.run(f"baton batch queue {flags}")


def upgrade(operator):
    operator.check_out()
    operator.send_new_code("/tmp/ray/cluster-baton.state")
    install_kernels(operator, ROOT)
    operator.run("deploy", "--restart")


def test_an_upgrade_fails_no_request_and_loses_no_item_or_usage(tiny_folder, tmp_path):
    with new_operator(tmp_path, CHECKOUT) as operator:
        shutil.copytree(tiny_folder, operator.laptop.home / "tiny")
        place = f"--host {operator.laptop.address} --port 8080 --token {TOKEN}"
        operator.laptop.start(f"python -m tests.support.hub ~/tiny {place}", ROOT).stdout.readline()
        operator.file["models"][0] |= {"source": "acme/tiny", "name": "tiny"}
        operator.file["limits"] = {"requests_per_minute": 6000}
        check_out_release(operator)
        operator.ray("up")
        (operator.key,) = re.findall(r"baton_\w{61}", operator.run("deploy"))
        assert operator.call(f"{URL}/version")[0] == 404

        limit_queue(operator, 1)
        reply = operator.call(f"{RUN}?queueRequest=true", {"requests": [BODY] * ITEMS})[2]
        poll, replies = {"request_id": json.loads(reply)["result"]["request_id"]}, []
        with ThreadPoolExecutor() as pool:
            upgrading = pool.submit(upgrade, operator)
            while not upgrading.done():
                replies.append(operator.call(RUN, BODY))
                time.sleep(0.5)
        upgrading.result()
        assert [body for code, _, body in replies if code != 200] == []
        assert operator.call(f"{URL}/version")[0] == 200

        assert operator.call(RUN, poll)[0] == 202, "the batch spans the upgrade"
        limit_queue(operator, 0)
        wait_for(lambda: operator.call(RUN, poll)[0] == 200, 180)
        responses = json.loads(operator.call(RUN, poll)[2])["result"]["responses"]
        assert sum(each["success"] for each in responses) == ITEMS
        usage = json.loads(operator.call(f"{URL}/admin/usage")[2])["total"]
        assert usage["requests"] == ITEMS + len(replies)
