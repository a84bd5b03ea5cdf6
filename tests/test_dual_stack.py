"""Every listener on IPv6 as on IPv4, and on hosts that have no IPv6."""

import json
import re
import shlex
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from harness import FREE_PORTS, PROGRAMS, Server, fetch, run
from spans import Collector, Parent

import rondo

LISTENERS = ("listen", "metrics-listen", "http-listen", "probe-listen")
PORTS = (50051, 9464, 8000, 50052)
BOTH = ["127.0.0.1", "[::1]"]
# Prints whether each HOST:PORT takes a connection.
CONNECT = """
import json, socket, sys
def connects(host, _, port):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as own:
        return own.connect_ex((host.strip("[]"), int(port))) == 0
print(json.dumps([connects(*address.rpartition(":")) for address in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no ::1")


@pytest.fixture
def in_own_network(small_models, tool):
    """Starts a server in a network namespace, where it may take any port on every address."""
    unshare = [tool("unshare"), "--map-root-user", "--net"]
    ip = tool("ip")
    if run(*unshare, ip, "link", "set", "lo", "up").returncode != 0:
        pytest.skip("this user cannot make a network namespace")

    def start(setup, *flags):
        if run(*unshare, "sh", "-c", setup).returncode != 0:
            pytest.skip("this user cannot change a network namespace's settings")
        # The script drops the harness's own flags, which would hide the defaults.
        own = [str(PROGRAMS / "rondo-server"), f"--models={small_models}", "--devices=cpu", *flags]
        script = f"{ip} link set lo up && {setup} && exec {shlex.join(own)}"
        return Server(small_models, program=[*unshare, "sh", "-c", script])

    return start


def reachable(server, tool, hosts):
    """Those of the hosts that have every listener. Any other has none."""
    enter = [tool("nsenter"), f"--target={server.process.pid}", "--user", "--net"]
    addresses = [f"{host}:{port}" for host in hosts for port in PORTS]
    done = run(*enter, "--preserve-credentials", sys.executable, "-c", CONNECT, *addresses)
    connected = np.reshape(json.loads(done.stdout), (len(hosts), len(PORTS)))
    assert (connected.all(1) == connected.any(1)).all(), connected
    return [host for host, own in zip(hosts, connected, strict=True) if own.all()]


def flags_for(host):
    """For None, the defaults, and localhost where there is none."""
    flags = [f"--{f}={host or 'localhost'}:{p}" for f, p in zip(LISTENERS, PORTS, strict=True)]
    return flags if host else flags[2:]


@pytest.mark.usefixtures("ipv6")
@pytest.mark.parametrize(
    ("host", "want"),
    [
        (None, BOTH),
        ("[::]", [*BOTH, "127.0.0.2"]),
        ("0.0.0.0", [*BOTH, "127.0.0.2"]),
        ("[::1]", ["[::1]"]),
        ("127.0.0.1", ["127.0.0.1"]),
    ],
)
def test_a_host_means_the_same_to_every_listener(in_own_network, tool, host, want):
    with in_own_network("echo 1 >/proc/sys/net/ipv6/bindv6only", *flags_for(host)) as server:
        assert reachable(server, tool, [*BOTH, "127.0.0.2"]) == want


@pytest.mark.usefixtures("ipv6")
@pytest.mark.parametrize("host", [None, "[::]"])
@pytest.mark.parametrize("lack", ["turned off", "absent"])
def test_it_starts_on_a_host_without_ipv6(in_own_network, tool, mock, host, lack):
    setup = "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6"
    if lack == "absent":
        setup = f"export LD_PRELOAD={mock('no_ipv6')}"
    with in_own_network(setup, *flags_for(host)) as server:
        assert reachable(server, tool, BOTH) == ["127.0.0.1"]


@pytest.fixture(scope="module")
def collector(ipv6):
    with Collector("[::1]:0") as running:
        yield running


@pytest.fixture(scope="module")
def server(small_models, collector):
    flags = [f"--{flag}=localhost:0" for flag in LISTENERS]
    flags += ["--http-allow-origin=http://[::1]:5173", f"--otlp-endpoint={collector.url}"]
    with Server(small_models, "--devices=cpu", *flags) as running:
        yield running


def on_ipv6(address):
    return address.replace(*BOTH)


def test_the_clients_the_metrics_and_the_collector_work_on_ipv6(server, collector, tmp_path):
    address, x, parent = on_ipv6(server.address), np.ones((2, 1, 3), "f"), Parent()
    assert f"listening on {server.address} and {address}\n" in server.log
    with rondo.Client(address) as client, client.sequence("lstm") as sequence:
        y = client.forward("lstm", x).y
        assert np.allclose(sequence.feed(x[:, 0]), y[:, 0], rtol=1e-5, atol=1e-7)
    np.savez(tmp_path / "in.npz", x=x)
    files = ["-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz", f"--traceparent={parent}"]
    run(PROGRAMS / "rondo", "forward", "lstm", *files, "--server", address, check=True)
    assert np.array_equal(np.load(tmp_path / "out.npz")["y"], y)
    assert collector.requests(parent)
    assert "rondo_build_info" in fetch(on_ipv6(server.metrics_url))


def test_origins_may_be_in_brackets(server):
    address = on_ipv6(server.http_address)

    def status(**headers):
        with closing(HTTPConnection(address, timeout=120)) as connection:
            connection.request("GET", "/v1/models", headers=headers)
            return connection.getresponse().status

    assert status(Origin=f"http://{address}") == status(Origin="http://[::1]:5173") == 200
    assert status(Origin="http://[::1]:5174") == status(Host="other.example") == 403


@pytest.mark.usefixtures("ipv6")
@pytest.mark.parametrize("flag", LISTENERS)
def test_a_port_that_is_taken_in_one_family_is_an_error(small_models, flag):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as holder:
        given = f"--{flag}=localhost:{holder.getsockname()[1]}"
        flags = [f"--models={small_models}", "--devices=cpu", *FREE_PORTS, given]
        done = run(PROGRAMS / "rondo-server", *flags)
    assert done.returncode == 1
    assert re.search(rf"the port is taken.*\(--{flag}\)", done.stderr)


@pytest.mark.parametrize("address", ["::1:50051", "[::1]", "[::1:50051"])
def test_an_address_of_ipv6_needs_brackets_and_a_port(small_models, address):
    done = run(PROGRAMS / "rondo-server", f"--models={small_models}", f"--listen={address}")
    assert done.returncode != 0
    assert "[::1]:50051" in done.stderr
