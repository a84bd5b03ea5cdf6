"""What the tests of deploy/ share: its files, and a real Prometheus."""

import json
import math
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from harness import ROOT, fetch, reserve_address, run, wait_until

CHART = ROOT / "deploy/helm/rondo"
MONITORING = ROOT / "deploy/monitoring"
PODMAN = ROOT / "tools/image/podman"

in_source_tree = pytest.mark.skipif(not CHART.exists(), reason="not in the source tree")


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def parse_yaml(text):
    """A list of the documents."""
    lines = output("yq", "--output-format=json", "--indent=0", "explode(.)", input=text)
    return [json.loads(line) for line in lines.splitlines()]


def read_yaml(path):
    return parse_yaml(path.read_text())[0]


@contextmanager
def background(*command, **options):
    with subprocess.Popen([str(part) for part in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def prometheus(folder, config):
    """Yields a function from a query to its samples, as (labels, value), without any NaN."""
    config |= {"global": {"scrape_interval": "250ms"}, "rule_files": []}
    (folder / "prometheus.json").write_text(json.dumps(config))
    log = folder / "prometheus.log"
    flags = ["--config.file=prometheus.json", "--storage.tsdb.path=data"]
    address = reserve_address()
    flags += [f"--web.listen-address={address}"]

    def query(expression):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        result = json.loads(fetch(url))["data"]["result"]
        samples = [(sample["metric"], float(sample["value"][1])) for sample in result]
        return [sample for sample in samples if not math.isnan(sample[1])]

    with (
        log.open("w") as sink,
        background("prometheus", *flags, cwd=folder, stderr=sink) as process,
    ):
        wait_until(lambda: process.poll() is not None or "ready to receive" in log.read_text())
        assert process.poll() is None, log.read_text()
        yield query
