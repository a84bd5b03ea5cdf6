"""The server's spans, and its lines about slow requests. test_real_collector.py has real peers."""

import asyncio
import contextvars
import re
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import web
from harness import FREE_PORTS, HTTP, PROGRAMS, Server, certify, reserve_address, run, wait_until
from inference import infer, inputs_of
from links import chunk
from spans import Collector, Parent

import rondo
from rondo._tracing import for_message

X = np.ones((2, 1, 3), "f")
MESSAGES = 5  # That a parent gets.
STREAM = "rondo.v1.RondoService/Stream"


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(small_models, collector):
    flags = [f"--otlp-endpoint={collector.url}", f"--max-traced-messages={MESSAGES}", HTTP]
    flags += ["--slow-request-seconds=0", "--allow-shared-memory", "--allow-training"]
    with Server(small_models, "--devices=cpu", *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with rondo.Client(server.address) as connected:
        yield connected


@pytest.fixture
def within(monkeypatch):
    """Stands in for OpenTelemetry's API, and gives what makes a span the current one."""
    current, none = contextvars.ContextVar("span"), SimpleNamespace(is_valid=False)
    span = SimpleNamespace(get_span_context=lambda: current.get(none))
    api = SimpleNamespace(get_current_span=lambda: span)
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", api)

    @contextmanager
    def enter(parent=None):
        parent = parent or Parent()
        ids = {"trace_id": int(parent.trace, 16), "span_id": int(parent.span, 16)}
        token = current.set(SimpleNamespace(is_valid=True, trace_flags=int(parent.sampled), **ids))
        yield parent
        current.reset(token)

    return enter


@pytest.fixture
def settle(client, collector, within):
    """Waits for the spans of every request that has had its reply."""

    def wait():
        with within() as last:
            client.forward("lstm", X)
        collector.requests(last)

    return wait


def summary(span):
    return span.name, span.attributes["rondo.transport"], span.attributes["rondo.model"]


def test_a_call_has_spans_that_agree_with_its_reply(client, collector, within):
    before = time.time_ns()
    with within() as parent:
        execution = client.forward("lstm", X).execution
    (span,) = collector.requests(parent)
    wait, batch, _ = collector.parts(span)
    assert summary(span) == ("rondo.v1.RondoService/Forward", "grpc", "lstm")
    assert (span.error, span.attributes["rondo.model_version"]) == (None, 1)
    assert before - 60e9 < span.start < time.time_ns() + 60e9  # The clock may be set meanwhile.
    assert wait.attributes["rondo.queue_seconds"] == execution.queue_seconds
    assert batch.end - batch.start == round(execution.compute_seconds * 1e9)
    assert batch.attributes == {
        "rondo.device": "cpu",
        "rondo.kernel": execution.kernel,
        "rondo.batch_size": 1,
    }
    assert span.resource["service.name"] == "rondo"


def test_every_call_that_computes_is_traced(client, collector, within):
    optimizer = rondo.Optimizer(kind="sgd", learning_rate=0.1)
    with within() as parent, client.create_trainer("lstm", optimizer) as trainer:
        client.models()
        client.infer("lstm", {"x": X})
        client.backward("lstm", X, dy=np.ones((2, 1, 5), "f"))
        trainer.step(X, np.ones((2, 1, 5), "f"), loss="mse")
    spans = collector.requests(parent, 3)
    assert [span.name.split("/")[1] for span in spans] == ["Infer", "Backward", "Step"]
    assert all(map(collector.parts, spans))


def test_a_failure_is_a_span_with_its_error_whatever_the_names_bytes(server, collector):
    parent = Parent()
    assert web.infer(server, "ab%FF", {"x": X}, {"traceparent": parent}).status == 404
    (span,) = collector.requests(parent)
    assert (span.attributes["error.type"], span.attributes["rondo.model"]) == ("NOT_FOUND", "ab")
    assert "there is no model" in span.error
    assert not collector.children(span.id)


def test_a_parent_decides_and_a_request_with_none_begins_a_trace(server, collector, settle):
    for header in (unsampled := Parent(sampled=False), "nonsense"):
        assert web.infer(
            server, "words", {"x": np.ones((2, 1), "i8")}, {"traceparent": header}
        ).outputs
    settle()
    (root,) = [span for span in collector.spans if span.attributes.get("rondo.model") == "words"]
    assert (root.parent, root.trace != unsampled.trace) == ("", True)
    assert collector.parts(root)


def test_the_open_inference_protocol_is_traced(server, collector):
    parent, own, results = Parent(), Parent(), []
    headers = {"traceparent": str(parent)}
    infer(server, "lstm", {"x": X}, headers=headers)
    assert web.infer(server, "lstm", {"x": X}, headers).status == 200
    with triton.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: results.append(error), headers=headers)
        for parameters in (None, {"traceparent": str(own)}):
            client.async_stream_infer("lstm", inputs_of({"x": X}), parameters=parameters)
        wait_until(lambda: len(results) == 2)
    spans = [*collector.requests(own), *collector.requests(parent, 3)]
    assert [summary(span)[:2] for span in spans] == [
        ("inference.GRPCInferenceService/ModelStreamInfer", "grpc"),
        ("inference.GRPCInferenceService/ModelInfer", "grpc"),
        ("POST /v2/models/{model}/infer", "http"),
        ("inference.GRPCInferenceService/ModelStreamInfer", "grpc"),
    ]
    assert all(map(collector.parts, spans))


@pytest.mark.parametrize("by_header", [True, False])
def test_a_websocket_takes_its_parent_from_a_header_or_from_open(server, collector, by_header):
    parent = Parent()
    given = {"traceparent": str(parent)}
    with web.WebSocket(server, "lstm", **(given if by_header else {})) as socket:
        socket.open(**({} if by_header else given))
        socket.play([X])
    _, fed, _ = collector.requests(parent, 3)
    assert summary(fed) == ("GET /v1/models/{model}/stream", "websocket", "lstm")
    assert collector.parts(fed)


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_each_message_of_a_stream_has_its_own_parent(
    server, collector, within, transport, monkeypatch
):
    monkeypatch.setattr("rondo._reconnecting_call.WAIT_SECONDS", 120)
    client = rondo.Client(server.address, shared_memory=transport == "shared_memory")
    with client, client.stream("lstm") as stream:
        stream.open(1, 2)
        with within() as first:
            stream.feed_many([1, 2], X[:, 0])
        with within() as second:
            assert stream.send(exports=[3]).errors
        with within() as third:
            stream.close(1)
    (fed,), (failed,), (closed,) = map(collector.requests, (first, second, third))
    assert summary(fed) == summary(closed) == (STREAM, transport, "lstm")
    assert fed.attributes["rondo.chunks"] == 2
    assert collector.parts(fed)[1].attributes["rondo.batch_size"] == 2
    assert failed.attributes["error.type"] == "NOT_FOUND"


def test_tasks_that_share_a_message_each_get_its_spans(server, collector, within):
    async def feed(sequence):
        with within() as parent:
            await sequence.feed(X[:, 0])
        return parent

    async def main():
        async with (
            rondo.AsyncClient(server.address) as client,
            client.sequence("lstm") as one,
            client.sequence("lstm") as other,
        ):
            with within() as call:
                await client.forward("lstm", X)
            return call, await asyncio.gather(feed(one), feed(other))

    call, parents = asyncio.run(main())
    assert len(collector.requests(call)) == 1
    for (span,) in map(collector.requests, parents):
        assert span.name == STREAM
        assert collector.parts(span)


def test_a_message_names_its_sampled_callers_or_else_one_other():
    sampled, others = ([str(Parent(own)) for _ in range(70)] for own in (True, False))
    assert for_message([*others, sampled[0], *sampled]) == sampled[:64]
    assert for_message(others) == others[:1]


def test_a_long_stream_adds_few_spans_to_a_trace(server, client, collector, within, settle):
    with within() as parent, client.sequence("lstm") as sequence:
        for _ in range(3 * MESSAGES):
            sequence.feed(X[:, 0])
    of_call = Parent()
    with grpc.insecure_channel(server.address) as channel:
        requests = (chunk("lstm", 2 * index, X[:, 0]) for index in range(3 * MESSAGES))
        metadata = [("traceparent", str(of_call))]
        list(channel.stream_stream(f"/{STREAM}")(requests, metadata=metadata))
    settle()
    assert [len(collector.requests(own)) for own in (parent, of_call)] == [MESSAGES] * 2


@pytest.mark.parametrize("command", ["forward", "stream"])
def test_the_command_joins_the_trace_in_its_environment(server, collector, command, monkeypatch):
    parent = Parent()
    monkeypatch.setenv("TRACEPARENT", str(parent))
    server.call(command, "lstm", {"x": X})
    assert collector.requests(parent)[0].name == f"rondo.v1.RondoService/{command.title()}"


def test_opentelemetrys_variables_set_up_a_collector_with_tls(small_models, tmp_path, monkeypatch):
    certificate, key = certify(tmp_path, "collector")
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    with Collector(credentials=credentials) as collector:
        for name, value in {
            "EXPORTER_OTLP_ENDPOINT": f"{collector.url}/",
            "EXPORTER_OTLP_CERTIFICATE": str(certificate),
            "EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20secret=, tenant=a",
            "SERVICE_NAME": "speech",
            "RESOURCE_ATTRIBUTES": "service.name=other,zone=a%2Cb",
            "TRACES_SAMPLER_ARG": "0",
        }.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        with Server(small_models, "--devices=cpu") as server:
            infer(server, "lstm", {"x": X})
            infer(server, "lstm", {"x": X}, headers={"traceparent": str(parent := Parent())})
            (span,) = collector.requests(parent)
            assert wait_until(lambda: server.metric("rondo_spans_total", result="exported")) == 4
            assert "secret" not in server.log
    assert (span.resource["service.name"], span.resource["zone"]) == ("speech", "a,b")
    sent = collector.metadata[0]
    assert (sent["authorization"], sent["tenant"]) == ("Bearer secret=", "a")


def test_a_collector_that_is_away_or_hangs_holds_up_no_call(small_models):
    address = reserve_address()
    with Server(small_models, "--devices=cpu", f"--otlp-endpoint={address}") as server:

        def call():
            return infer(server, "lstm", {"x": X})

        call()
        wait_until(lambda: "cannot export spans" in server.log)
        with Collector(address) as collector:
            wait_until(lambda: call() and "spans are exported again" in server.log)
            collector.answers.clear()
            answered = len(collector.metadata)
            wait_until(lambda: call() and len(collector.metadata) > answered)
            call()
            server.terminate()
            assert "--drain-seconds ran out" not in server.log


def test_a_slow_request_is_logged_with_its_breakdown_without_a_collector(small_models, within):
    flags = ["--devices=cpu", "--slow-request-seconds=1e-9"]
    with Server(small_models, *flags) as server, rondo.Client(server.address) as client:
        with within() as parent:
            client.forward("lstm", X)
        client.stream("lstm").send(opens=[1], ids=[1], x=X[0])
        with pytest.raises(rondo.RondoError):
            client.forward("none", X)
        call, message, failure = re.findall("warning slow request: (.*)", server.log)
    assert call.endswith(f"; trace {parent.trace}")
    assert failure.endswith("; it failed with NOT_FOUND")
    for line, method in ((call, "Forward"), (message, "Stream")):
        assert line.startswith(f'rondo.v1.RondoService/{method} over grpc for "lstm"')
        whole, *parts = map(float, re.findall(r"(?:took|wait|batch|reply) ([\d.]+) ms", line))
        assert (len(parts), whole) == (3, pytest.approx(sum(parts), abs=0.021))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--otlp-endpoint=http://localhost:4318/v1/traces", "with no path"),
        ("--otlp-endpoint=localhost", "a collector's port"),
        ("--otlp-endpoint=::1:4317", "a collector's port"),
        ("--otlp-headers=secret", "needs KEY=VALUE"),
        ("--otlp-headers=key=secret%0A", "printable ASCII"),
        ("--trace-attributes=a", "--trace-attributes"),
        ("--trace-ratio=2", "--trace-ratio"),
    ],
)
def test_a_bad_setting_is_an_error(small_models, flag, cause):
    flags = [*FREE_PORTS, f"--otlp-endpoint={reserve_address()}", flag]
    done = run(PROGRAMS / "rondo-server", f"--models={small_models}", *flags)
    assert done.returncode != 0
    assert cause in done.stderr
    assert "secret" not in done.stderr
