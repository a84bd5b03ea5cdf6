"""The dashboard, the alerts and the autoscaler's queries, on a real Prometheus."""

import json
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from deployment import MONITORING, background, in_source_tree, output, prometheus, read_yaml
from harness import PROGRAMS, RefusedError, Server, wait_until
from safetensors.torch import save_file

pytestmark = in_source_tree

# What Grafana and prometheus-adapter put into their queries.
VARIABLES = {
    "$__rate_interval": "1m",
    "$namespace": "test",
    "$instance": ".*",
    "$model": ".*",
    "<<.LabelMatchers>>": 'namespace="test"',
    "<<.GroupBy>>": "pod",
}


def dashboard_queries():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            yield target["expr"], re.findall(r"{{(\w+)}}", target["legendFormat"])
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        yield series, [label]


def adapter_queries():
    for rule in read_yaml(MONITORING / "adapter-values.yaml")["rules"]["custom"]:
        yield rule["seriesQuery"], rule["resources"]["overrides"]
        yield rule["metricsQuery"], ["pod"]


def load(server):
    """One of everything that the dashboard counts. The server has room for four sequences."""
    wait_until(lambda: server.metric("rondo_slots_used") == 1)  # The live stream's alone.
    for method in ("forward", "backward"):
        server.call(method, "lstm", {"x": torch.randn(4, 2, 3)})
    server.call("stream", "lstm", {"x": torch.randn(4, 2, 3)}, "--chunk=2")
    with suppress(RefusedError):
        server.call("forward", "lstm", {"x": torch.randn(4, 2, 7)})
    with suppress(RefusedError):
        server.call("stream", "lstm", {"x": torch.randn(4, 5, 3)}, "--chunk=2")


def test_every_query_has_data_from_a_loaded_server(tool, small_models, tmp_path):
    tool("prometheus")
    tool("yq")
    save_file({"x": torch.randn(1000, 1, 3)}, tmp_path / "in")
    config = read_yaml(MONITORING / "prometheus-compose.yaml")
    with ExitStack() as stack:
        server = stack.enter_context(Server(small_models, "--devices=cpu", "--max-sequences=4"))
        config["scrape_configs"][0]["static_configs"] = [
            {
                "targets": [server.metrics_url.split("/")[2]],
                "labels": {"namespace": "test", "pod": "only"},
            }
        ]
        query = stack.enter_context(prometheus(tmp_path, config))
        live = [PROGRAMS / "rondo", "stream", "lstm", "-i", "in", "-o", "out", "--chunk=1"]
        live += ["--interval-ms=200", f"--server={server.address}"]
        stack.enter_context(background(*live, cwd=tmp_path))

        def has_data(expression, labels):
            for name, value in VARIABLES.items():
                expression = expression.replace(name, value)
            values = [value for own, value in query(expression) if set(labels) <= own.keys()]
            # No sequence idles in this test, so that one counter stays at 0.
            return any(value > 0 or "expired" in expression for value in values)

        # A rate needs a rise between two scrapes, and a scrape may fall anywhere in the load.
        empty, deadline = [*dashboard_queries(), *adapter_queries()], time.monotonic() + 120
        while empty and time.monotonic() < deadline:
            load(server)
            empty = [asked for asked in empty if not has_data(*asked)]
        assert empty == []

        rules = (MONITORING / "alerts.yaml").read_text()
        for name in set(re.findall(r"\brondo_\w+", rules)):
            wait_until(lambda name=name: query(name))  # A scrape that is late leaves a gap.


def test_the_autoscaler_reads_a_pods_fullest_device(tool, tmp_path):
    tool("yq")
    rules = read_yaml(MONITORING / "adapter-values.yaml")["rules"]["custom"]
    (query,) = (own["metricsQuery"] for own in rules if own["name"]["as"] == "rondo_slot_use_ratio")
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    series = [
        {"series": f'{name}{{namespace="test", pod="a", device="{device}"}}', "values": str(value)}
        for device, used in (("cuda:0", 90), ("cuda:1", 40), ("cpu", 0))
        for name, value in (("rondo_slots", 100), ("rondo_slots_used", used))
    ]
    check = {"expr": query, "exp_samples": [{"labels": '{pod="a"}', "value": 0.9}]}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in output(tool("promtool"), "test", "rules", tmp_path / "test.json")


def test_the_alerts_pass_their_own_tests(tool):
    assert "SUCCESS" in output(tool("promtool"), "test", "rules", MONITORING / "alerts_test.yaml")
    tested = (MONITORING / "alerts_test.yaml").read_text()
    for name in re.findall(r"alert: (\w+)", (MONITORING / "alerts.yaml").read_text()):
        assert f"alertname: {name}\n        exp_alerts:" in tested


def test_the_compose_files_prometheus_finds_the_rules(tool):
    checked = output(tool("promtool"), "check", "config", MONITORING / "prometheus-compose.yaml")
    assert "rules found" in checked


def test_the_compose_file_mounts_what_exists_and_listens_on_loopback(tool, monkeypatch):
    monkeypatch.setenv("RONDO_IMAGE", "rondo:test")
    command = [tool("docker-compose"), "-f", MONITORING / "compose.yaml", "config", "--format=json"]
    services = json.loads(output(*command))["services"]
    assert services.keys() == {"rondo", "prometheus", "grafana"}
    for service in services.values():
        assert all(Path(volume["source"]).exists() for volume in service["volumes"])
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
