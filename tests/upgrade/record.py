"""Records what a release stores, for `test_upgrade.py` to open with today's code.

Run it as `python -m tests.upgrade.record CHECKOUT FOLDER`, where CHECKOUT is a built checkout of
the release, and FOLDER/files has the cluster files whose values are to be recorded.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.batches import SECRET, item
from tests.support.databases import Postgres
from tests.support.http import wait_for
from tests.support.models import write_tiny_model
from tests.support.server import Server

COMMAND = (sys.executable, "-P", "-c", "from cluster.cli import main; main()")
PROMPT = "The disk tier keeps these blocks across an upgrade. " * 3
USAGE = "/admin/usage?since=2020-01-01"
CLUSTER_FILE = f"""\
state_dir: state
usage_days: 36500
limits: {{requests_per_minute: 600}}
queue: {{retention_days: 36500}}
webhooks: [{{url: "http://127.0.0.1:9/events", secret: "{SECRET}"}}]
models:
  - source: model
    name: tiny
    dtype: bfloat16
    price: {{input: 0.60, cached_input: 0.10, output: 3.00}}
    groups:
      - {{role: decode, device: cpu, kv_memory: 1MiB, kv_disk: 128KiB}}
"""
# Runs in the release: the values of each cluster file, and what `baton deploy` leaves in Ray.
DESCRIBE = """
import json, pathlib, msgspec
from cluster.config import load_config
from cluster.launch import Launch
from cluster.planning import plan_cluster
from cluster.rollout import Position
from cluster.settings import router_settings
from cluster.versions import first_counts

config = load_config(pathlib.Path("cluster.yaml"))
groups = plan_cluster(config, [False], serving=False).groups
settings = router_settings(config, "127.0.0.1")
launch = Launch(host="::", port=1, grpc_port=2, routers=1, groups=groups, settings=settings)
print(json.dumps(msgspec.to_builtins({
    "files": {file.name: load_config(file) for file in sorted(pathlib.Path("files").iterdir())},
    "deploy": Position(launch, list(first_counts(launch).items())),
})))
"""


def importing_from(checkout):
    return {"PYTHONPATH": f"{checkout}:{checkout}/proto"}


def describe(checkout, folder):
    options = {"cwd": folder, "env": os.environ | importing_from(checkout), "text": True}
    output = subprocess.check_output([sys.executable, "-c", DESCRIBE], **options)
    (folder / "values.json").write_text(output.splitlines()[-1].replace(f"{folder}/", "") + "\n")


def record(checkout, folder, state, database):
    """Returns what the release answered. It leaves the queue paused, with one batch waiting."""
    environment = importing_from(checkout) | {"BATON_DATABASE": database}

    def baton(*arguments):
        options = {"env": os.environ | environment, "text": True}
        return subprocess.check_output([*COMMAND, *arguments], **options).strip()

    keys = {name: baton("keys", "create", "acme", "--name", name) for name in ("live", "revoked")}
    keys["admin"] = baton("keys", "create", "--admin")
    baton("keys", "revoke", keys["revoked"])
    file = folder / "cluster.yaml"
    with Server(state, "--config", file, command=COMMAND, env=environment) as server:

        def call(key, method, path, body=None):
            headers = {"x-api-key": keys[key]}
            reply = server.http.request(method, path, json=body, headers=headers)
            return reply.raise_for_status().json()

        run = "/client/v4/accounts/acme/ai/run/tiny"

        def submit():
            items = [item(text, external_reference=text) for text in ("one", "twö")]
            return call("live", "POST", f"{run}?queueRequest=true", {"requests": items})["result"][
                "request_id"
            ]

        def poll(batch):
            return call("live", "POST", run, {"request_id": batch})["result"]

        for _ in range(2):
            call("live", "POST", run, item(PROMPT))
        ended = submit()
        wait_for(lambda: "responses" in poll(ended))
        wait_for(lambda: call("admin", "GET", USAGE)["total"]["requests"] == 4)
        call("admin", "PATCH", "/admin/queue", {"paused": True})
        return {
            "keys": keys,
            "key_list": json.loads(baton("keys", "list", "--json")),
            "ended": ended,
            "results": poll(ended),
            "waiting": submit(),
            "usage": call("admin", "GET", USAGE),
        }


def main(checkout, folder):
    write_tiny_model(folder / "model", hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    (folder / "cluster.yaml").write_text(CLUSTER_FILE)
    describe(checkout, folder)
    (folder / "state").mkdir()
    with tempfile.TemporaryDirectory() as state, Postgres() as postgres:
        url = postgres.empty()
        answers = {"postgresql": record(checkout, folder, Path(state), url)}
        dump = ["pg_dump", "--no-owner", "--inserts", url]
        lines = subprocess.check_output(dump, text=True).splitlines(keepends=True)
        (folder / "postgresql.sql").write_text(
            "".join(line for line in lines if not line.startswith(("--", "\\", "\n")))
        )
        database = str(folder / "state/baton.db")
        answers["sqlite"] = record(checkout, folder, Path(state), database)
        shutil.copytree(Path(state, "kv-1"), folder / "state/kv-1")
    (folder / "state/baton.db-shm").unlink(missing_ok=True)  # SQLite rebuilds it
    (folder / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
