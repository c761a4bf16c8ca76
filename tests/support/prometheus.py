"""Runs the real Prometheus, from the configuration in deploy/prometheus."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import yaml

from cluster.hardware.machine import reserve_ports
from tests.support.http import wait_for
from tests.support.paths import ROOT

DEPLOY = ROOT / "deploy"


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, path, **parameters):
        reply = self._http.get(f"/api/v1/{path}", params=parameters)
        assert reply.status_code == 200, (parameters, reply.text)
        return reply.json()["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def values(self, expression):
        return [float(series["value"][1]) for series in self.query(expression)]

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self._http.get("/-/ready").is_success


@contextmanager
def scraping(folder, port, key):
    """Runs the shipped configuration, with only its target and intervals changed."""
    shutil.copytree(DEPLOY / "prometheus", folder)
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "admin.key").write_text(key + "\n")
    address = f"127.0.0.1:{reserve_ports(1)[0]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    with (
        subprocess.Popen(
            ["prometheus", *flags, f"--web.listen-address={address}"], cwd=folder
        ) as run,
        httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as http,
    ):
        try:
            wait_for((server := Prometheus(http)).is_ready)
            yield server
        finally:
            run.kill()
