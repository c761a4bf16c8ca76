"""One real cluster with two routers and keys, a real Prometheus, and a collector. In order."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.support.http import wait_for
from tests.support.needs import need_program
from tests.support.otlp import Collector, number
from tests.support.prometheus import DEPLOY, scraping
from tests.support.server import Server, run_baton
from tests.support.submits import prompt

pytestmark = pytest.mark.ops

COMPLETED = 'baton_requests_total{gen_ai_request_model="tiny", outcome="completed"}'
QUICK = {"OTEL_BSP_SCHEDULE_DELAY": "200", "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
VARIABLES = {"$job": "baton", "$model": ".*", "$__rate_interval": "5m"}


@pytest.fixture(scope="module")
def watched(tmp_path_factory, tiny_folder):
    for program in ("prometheus", "promtool"):
        need_program(program)
    folder = tmp_path_factory.mktemp("watched")
    config = {"routers": 2, "models": [{"name": "tiny", "source": str(tiny_folder)}]}
    (folder / "cluster.yaml").write_text(yaml.safe_dump(config))
    key, read_only = (
        run_baton("keys", "create", "ops", scope, "--state-dir", folder).stdout.strip()
        for scope in ("--admin", "--read-only")
    )
    flags = "--config", "cluster.yaml", "--kv-memory", "16MiB"
    with (
        Collector("grpc") as collector,
        Server(folder, *flags, env=collector.environment | QUICK) as cluster,
        scraping(folder / "prometheus", cluster.port, read_only) as prometheus,
    ):
        cluster.http.headers["authorization"] = f"Bearer {key}"
        wait_for(lambda: prometheus.values("baton_routers") == [2])
        yield SimpleNamespace(cluster=cluster, collector=collector, prometheus=prometheus, key=key)


def send(cluster, count, seed):
    """Opens a connection for each request, so that both routers get some."""
    headers = {"x-baton-prefill": cluster.workers("prefill")[0]["id"], "connection": "close"}

    def complete(number):
        body = {"prompt": prompt(100, f"{seed}{number % 4}"), "max_tokens": 8, "ignore_eos": True}
        return cluster.http.post("/v1/completions", json=body, headers=headers).raise_for_status()

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(complete, range(count)))


def request_lines(cluster):
    log = (cluster.folder / f"cluster-{cluster.port}.log").read_text()
    return [json.loads(line) for line in log.splitlines() if '"event": "request"' in line]


def test_prometheus_the_collector_and_the_log_agree_on_what_two_routers_did(watched):
    cluster, collector, prometheus = watched.cluster, watched.collector, watched.prometheus
    replies = send(cluster, 20, "first")
    wait_for(lambda: prometheus.values(COMPLETED) == [20])
    assert prometheus.values('baton_tokens_total{kind="output"}') == [160]
    workers = cluster.workers()
    for query, name in [
        ("baton_transferred_bytes_total", "kv_bytes_received"),
        ("sum(baton_kv_blocks)", "blocks_total"),
    ]:
        assert prometheus.values(query) == [sum(worker[name] for worker in workers)] != [0]

    wait_for(lambda: number(collector.exports()[-1][1]["baton.requests"]) == 20)
    roots = wait_for(lambda: (own := [s for s in collector.spans() if not s.parent])[19:] and own)
    assert len({root.resource["service.instance.id"] for root in roots}) == 2
    resources = [root.resource for root in roots] + [each for each, _ in collector.exports()]
    assert {each["service.name"] for each in resources} == {"baton"}, "Ray itself sends nothing"
    assert all(name.startswith(("baton.", "gen_ai.")) for _, m in collector.exports() for name in m)

    logged = {line["request_id"]: line["trace_id"] for line in request_lines(cluster)}
    assert logged == {root.facts["baton.request.id"]: root.trace for root in roots}
    assert set(logged) == {reply.headers["x-request-id"] for reply in replies}
    refused = httpx.get(f"{cluster.url}/metrics", headers={"x-request-id": "mine"}, trust_env=False)
    assert (refused.status_code, refused.headers["x-request-id"]) == (401, "mine")
    wait_for(lambda: request_lines(cluster)[-1]["request_id"] == "mine")


def test_promtool_accepts_the_metrics_the_configuration_and_the_rules(watched):
    folder, text = watched.cluster.folder / "prometheus", watched.cluster.http.get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    (folder / "shipped.yml").write_text((DEPLOY / "prometheus/prometheus.yml").read_text())
    subprocess.run(["promtool", "check", "config", folder / "shipped.yml"], check=True)


def test_every_panel_has_data_and_every_rule_runs_on_series_that_exist(watched):
    prometheus = watched.prometheus
    dashboard = json.loads((DEPLOY / "grafana/baton.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f"count by ({label}) ({series}) unless count({series})")
    for query in queries:
        filled = re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)
        assert prometheus.query(filled), query

    def rules():
        (group,) = prometheus.get("rules")["groups"]
        return all(rule["health"] != "unknown" for rule in group["rules"]) and group["rules"]

    for rule in wait_for(rules):
        assert (rule["health"], rule["state"]) == ("ok", "inactive"), rule
        # Without its thresholds a rule must match, or a metric name or label in it is wrong.
        assert prometheus.query(re.sub(r"(==|>) [\d.]+", "!= -1", rule["query"])), rule["name"]


def test_a_key_made_through_the_proxy_works_on_both_routers_and_reaches_no_log_or_trace(watched):
    cluster, way = watched.cluster, ("--url", watched.cluster.url, "--api-key", watched.key)
    key = run_baton("keys", "create", "acme", "--expires", "1h", *way).stdout.strip()

    def statuses():
        headers = {"authorization": f"Bearer {key}", "connection": "close"}
        return {cluster.http.get("/account", headers=headers).status_code for _ in range(8)}

    assert statuses() == {200}
    assert "is revoked" in run_baton("keys", "revoke", key, *way).stderr
    assert statuses() == {401}
    wait_for(lambda: "/admin/keys/{key_id}" in repr(request_lines(cluster)))
    log = (cluster.folder / f"cluster-{cluster.port}.log").read_text()
    assert key[-48:] not in log + repr(watched.collector.spans())


def test_no_counter_falls_when_a_router_is_killed_and_replaced(watched):
    cluster, prometheus = watched.cluster, watched.prometheus
    (before,) = prometheus.values(COMPLETED)
    watched.collector.answering.clear()  # it hangs from here on, which must hold up nothing
    (victim := cluster.routers()[0]).kill()
    wait_for(lambda: len([router for router in cluster.routers() if router != victim]) == 2, 120)
    wait_for(lambda: cluster.http.get("/admin/status").is_success)
    send(cluster, 20, "second")
    wait_for(lambda: prometheus.values(COMPLETED) == [before + 20])
    names = [
        n for n in prometheus.get("label/__name__/values") if n.endswith(("_total", "_bucket"))
    ]
    assert len(names) > 10
    for name in names:
        assert prometheus.values(f"sum(resets({name}[1h]))") == [0], name
