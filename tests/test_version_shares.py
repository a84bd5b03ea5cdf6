"""The config's "versions": pins, canaries and rollbacks, and calls that name a version."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch
import tritonclient.grpc as triton
import web
from canary import make_versions, run_canary
from grpc import StatusCode
from harness import HTTP, RefusedError, Server, assert_close, save_model, wait_until
from inference import inputs_of
from torch import nn

import rondo
from rondo.torch import Remote

X = torch.linspace(-1, 1, 18).reshape(6, 1, 3)
SGD = rondo.Optimizer(kind="sgd", learning_rate=0.1)


def save_versions(folder, modules):
    for number, module in modules.items():
        (folder / f"m/{number}").mkdir(parents=True)
        save_model(folder / f"m/{number}", "model", module)
    return modules


def grus(*numbers):
    return {number: nn.GRU(3, 5).requires_grad_(False) for number in numbers}


def write_shares(folder, shares, **more):
    (folder / ".next").write_text(json.dumps({"versions": shares, **more}))
    (folder / ".next").rename(folder / "m/config.json")


def assert_equal(got, want):
    assert_close({"y": torch.as_tensor(got)}, {"y": want})


@contextmanager
def serve(folder, *flags):
    with (
        Server(folder, "--devices=cpu", "--poll-seconds=0", *flags) as server,
        rondo.Client(server.address) as client,
    ):
        yield server, client


@contextmanager
def refused(code, cause):
    with pytest.raises(rondo.RondoError, match=cause) as raised:
        yield
    assert raised.value.code == code


def takers(client, calls):
    return Counter(client.forward("m", X).execution.model_version for _ in range(calls))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Version 1 has three parts, 2 has one, 3 has none, and 4 is not served."""
    folder = tmp_path_factory.mktemp("models")
    modules = save_versions(folder, grus(1, 2, 3, 4))
    write_shares(folder, {1: 3, 2: 1, 3: 0})
    with serve(folder, HTTP) as (server, client):
        yield server, client, {number: gru(X)[0] for number, gru in modules.items()}


def test_calls_from_many_threads_are_shared_exactly(shared):
    _, client, wanted = shared
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: client.forward("m", X), range(80)))
    assert Counter(reply.execution.model_version for reply in replies) == {1: 60, 2: 20}
    for reply in replies:
        assert_equal(reply.y, wanted[reply.execution.model_version])


def test_every_kind_of_new_work_is_shared(shared):
    server, client, _ = shared
    arrays = {"x": X.numpy()}

    def by_triton(**options):
        return int(other.infer("m", inputs_of(arrays), **options).get_response().model_version)

    def by_socket():
        with web.WebSocket(server, "m") as socket:
            return socket.open()["version"]

    def by_rest():
        reply = web.call(server, "/v2/models/m/infer", web.request_of(arrays))
        return int(reply.json["model_version"])

    def by_sequence():
        with client.sequence("m") as sequence:
            return sequence.export().model_version

    with triton.InferenceServerClient(server.address) as other:
        for begin in (
            lambda: client.forward("m", {"x": X}).execution.model_version,
            lambda: client.backward("m", X).execution.model_version,
            by_triton,
            lambda: by_triton(sequence_id=1, sequence_start=True, sequence_end=True),
            by_socket,
            by_rest,
            by_sequence,
        ):
            assert Counter(begin() for _ in range(4)) == {1: 3, 2: 1}


def test_sequences_that_open_together_are_shared_and_each_keeps_its_version(shared):
    _, client, wanted = shared
    ids = list(range(8))
    with client.stream("m") as stream:
        stream.open(*ids)
        stream.fork(8, 1)
        y = torch.stack([stream.feed_many(ids, x.expand(8, 3), [1] * 8) for x in X])
        versions = [stream.export(own).model_version for own in range(9)]
    assert Counter(versions[:8]) == {1: 6, 2: 2}
    assert versions[8] == versions[1]
    for row in ids:
        assert_equal(y[:, row], wanted[versions[row]][:, 0])


@pytest.mark.parametrize("number", [2, 3])
def test_each_protocol_may_name_a_version(shared, number):
    server, client, wanted = shared
    name, y = f"m/{number}", wanted[number]
    assert client.model(name).version == number
    assert_equal(client.forward(name, X).y, y)
    assert_equal(client.infer(name, {"x": X})["y"], y)
    assert client.backward(name, X).execution.model_version == number
    assert client.explain(name)
    with client.sequence(name) as sequence:
        assert_equal(sequence.feed(X[:, 0]), y[:, 0])
    for command in ("forward", "stream"):
        assert_equal(server.call(command, name, {"x": X})["y"], y)
    with web.WebSocket(server, f"m/versions/{number}") as socket:
        assert socket.open()["version"] == number
        assert_equal(socket.play([X.numpy()])["y"], y[:, 0])
    request = web.request_of({"x": X.numpy()})
    reply = web.call(server, f"/v2/models/m/versions/{number}/infer", request)
    assert_equal(reply.outputs["y"].copy(), y)


def test_a_version_that_is_not_served_is_not_found(shared):
    server, client, _ = shared
    causes = dict.fromkeys(("m/4", "m/01"), "is not served here; the server has")
    causes |= {name: f'no model "{name}"; the server has m' for name in ("m/x", "m/1/2", "m/")}
    for name, cause in causes.items():
        for call in (client.model, lambda own: client.forward(own, X)):
            with refused(StatusCode.NOT_FOUND, cause):
                call(name)
    with refused(StatusCode.NOT_FOUND, "is not served here"):
        client.stream("m/4").open(1)
    with pytest.raises(RefusedError, match="is not served here"):
        server.call("forward", "m/4", {"x": X})
    assert web.call(server, "/v2/models/m/versions/4/ready").status == 404


def test_the_listing_has_each_version_with_its_share(shared):
    server, client, _ = shared
    info = client.model("m")
    listed = [(own.version, own.share) for own in (info, *info.other_versions)]
    assert listed == [(1, 3), (3, 0), (2, 1)]
    text = server.rondo("models").stdout
    for line in ("takes 3 in 4 of new work", "takes 1 in 4", "only the calls that name m/3"):
        assert line in text
    assert web.call(server, "/v2/models/m").json["versions"] == ["1", "2", "3"]


def test_a_backward_pass_is_on_the_version_of_its_forward_pass(shared):
    _, client, _ = shared
    tape = client.forward("m/2", X, keep_tape=True).tape
    with refused(StatusCode.INVALID_ARGUMENT, "the tape is of version 2"):
        client.backward("m/1", tape=tape)
    assert client.backward("m", tape=tape).execution.model_version == 2
    remote, gradients = Remote(client, "m", keep_tape=False), Counter()
    for _ in range(4):
        x = X.clone().requires_grad_()
        remote(x)[0].sum().backward()
        for number in (1, 2):
            dx = client.backward(f"m/{number}", X, dy=torch.ones(6, 1, 5)).gradients["dx"]
            gradients[number] += torch.allclose(x.grad, dx, atol=1e-5)
    assert gradients == {1: 3, 2: 1}


def test_latency_and_errors_are_counted_for_each_version_and_for_the_model(tmp_path):
    save_versions(tmp_path, {1: nn.GRU(3, 5), 2: nn.GRU(4, 5)})
    write_shares(tmp_path, {1: 3, 2: 1})
    with serve(tmp_path, HTTP) as (server, client), client.stream("m") as stream:
        with ThreadPoolExecutor(1) as pool:
            for _ in range(4):
                pool.submit(client.forward, "m", X)
                web.call(server, "/v2/models/m/versions/2/infer", web.request_of({"x": X.numpy()}))
        stream.open(1, 2, 3, 4)
        with pytest.raises(rondo.SequenceError):
            stream.feed_many([1, 2, 3, 4], X[:4, 0], [1] * 4)

        def both(name, method):
            name = f"rondo_version_{name}"
            return [server.metric(name, model="m", version=own, method=method) for own in (1, 2)]

        for method in ("Forward", "Stream"):
            assert both("requests_total", method) == [3, 0]
            assert both("errors_total", method) == [0, 1]
        assert both("errors_total", "Infer") == [0, 4]
        for name in ("request_duration_seconds_count", "compute_duration_seconds_count"):
            assert (both(name, "Forward"), both(name, "Stream")) == ([3, 0], [1, 0])
        assert [server.metric("rondo_version_sequences", version=own) for own in (1, 2)] == [3, 1]
        assert 'rondo_sequences{model="m"} 4' in server.metrics_page()
        assert server.metric("rondo_request_errors_total", model="m") == 5
        statistics = web.call(server, "/v2/models/m/stats").json["model_stats"]
        failed = {own["version"]: own["inference_stats"]["fail"]["count"] for own in statistics}
        assert failed == {"1": 0, "2": 4}

        write_shares(tmp_path, {1: 1})
        client.reload()
        stream.close(1, 2, 3, 4)
        wait_until(lambda: 'version="2"' not in server.metrics_page())
        assert server.metric("rondo_request_errors_total", model="m") == 5


def test_a_first_state_fails_only_the_sequences_whose_version_it_does_not_fit(tmp_path):
    save_versions(tmp_path, {1: nn.GRU(3, 5), 2: nn.GRU(3, 6)})
    write_shares(tmp_path, {1: 3, 2: 1})
    with serve(tmp_path) as (server, client), client.stream("m") as stream:
        assert len(stream.send(opens=[1, 2, 3, 4], h0=torch.ones(1, 4, 5)).errors) == 1
        with refused(StatusCode.INVALID_ARGUMENT, "h0"):
            stream.send(opens=[5, 6, 7, 8], h0=torch.ones(1, 4, 7))
        assert server.call("stream", "m", {"x": X.expand(6, 4, 3)})["hn"].shape == (1, 4, 5)
        assert 'all runs on "m/1"' in server.summary


def test_new_shares_change_no_hash_or_snapshot_and_load_nothing_again(tmp_path):
    for number in (1, 2):
        rondo.save(nn.GRU(3, 5), tmp_path / f"m/{number}/model.onnx")
    write_shares(tmp_path, {}, graph=True)
    with serve(tmp_path) as (_, client), client.sequence("m") as sequence:
        before, listed = sequence.export(), client.model("m")
        for shares in ({1: 1, 2: 1}, {1: 1}, {1: 2, 2: 8}):
            write_shares(tmp_path, shares, graph=True)
            assert client.reload() == []
            assert takers(client, sum(shares.values())) == shares
        info = client.model("m")
        assert (info.hash, info.sequences, list(info.retired)) == (listed.hash, 1, [])
        with client.sequence("m/2") as later:
            assert later.export() == before


def test_a_missing_or_broken_version_leaves_the_others_serving(tmp_path):
    modules = save_versions(tmp_path, grus(1, 2, 3))
    (tmp_path / "m/3/model.safetensors").write_text("half writ")
    write_shares(tmp_path, {1: 1, 2: 1, 3: 5, 7: 5})
    with serve(tmp_path, HTTP) as (server, client):
        (problem,) = client.reload()
        assert "version 3 is refused" in problem
        assert "version 7, which the folder lacks" in problem
        assert takers(client, 4) == {1: 2, 2: 2}
        with refused(StatusCode.FAILED_PRECONDITION, 'version 3 of model "m" is refused'):
            client.forward("m/3", X)
        paths = ("m", "m/versions/3", "m/versions/7")
        assert [web.call(server, f"/v2/models/{own}/ready").status for own in paths] == [
            200,
            503,
            404,
        ]

        (tmp_path / "m/1/model.safetensors").write_text("half writ")
        shutil.rmtree(tmp_path / "m/2")
        assert "the new files of version 1 are refused" in client.reload()[0]
        assert takers(client, 2) == {1: 2}
        assert_equal(client.forward("m", X).y, modules[1](X)[0])


def test_shares_that_cannot_be_followed_change_nothing_and_refuse_a_new_model(tmp_path):
    save_versions(tmp_path, grus(1, 2))
    write_shares(tmp_path, {1: 1})
    with serve(tmp_path) as (_, client):
        for shares, cause in (
            ({1: 0, 2: 0}, "every share"),
            ({2: 0, 5: 1}, "no version with a share can be served"),
            ({2: 10**7}, "the limit is 1000000"),
            ({1: 0.9, 2: 0.1}, "does not parse"),
            ({2: -1}, "does not parse"),
            ({"latest": 1}, "does not parse"),
            ([1, 2], "does not parse"),
        ):
            write_shares(tmp_path, shares)
            assert cause in client.reload()[0]
            assert takers(client, 2) == {1: 2}
        shutil.copytree(tmp_path / "m", tmp_path / "new")
        client.reload()
        assert "does not parse" in client.models()["new"].refusal


def test_versions_wins_over_tritons_policy_and_rondos_calls_may_name_that_ones_too(tmp_path):
    save_versions(tmp_path, grus(1, 2, 3))
    (tmp_path / "m/config.pbtxt").write_text("version_policy { latest { num_versions: 2 } }")
    with serve(tmp_path) as (_, client):
        assert takers(client, 2) == {3: 2}
        assert client.forward("m/2", X).execution.model_version == 2
        write_shares(tmp_path, {1: 1})
        client.reload()
        assert takers(client, 2) == {1: 2}


def test_a_versions_own_config_takes_the_place_of_the_models(tmp_path):
    modules = save_versions(tmp_path, grus(1, 2))
    write_shares(tmp_path, {1: 1, 2: 1}, after=[{"activation": "relu"}])
    (own := tmp_path / "m/2/config.json").write_text("{}")
    with serve(tmp_path) as (_, client):
        assert_equal(client.forward("m/1", X).y, modules[1](X)[0].relu())
        assert_equal(client.forward("m/2", X).y, modules[2](X)[0])
        own.write_text('{"after": [{"activation": "sigmoid"}]}')
        assert client.reload() == []
        assert_equal(client.forward("m/2", X).y, modules[2](X)[0].sigmoid())
        own.write_text('{"versions": {"2": 1}}')
        assert 'its own config has "versions"; move that to' in client.reload()[0]


def test_a_stream_that_names_a_version_resumes_after_that_is_rolled_back(tmp_path):
    gru = grus(2)[2]
    save_versions(tmp_path, {1: gru, 2: gru})
    write_shares(tmp_path, {1: 1, 2: 0, 3: 0})
    with Server(tmp_path, "--devices=cpu") as first:
        stream = rondo.Client(first.address).stream("m/2")
        stream.open(1)
        stream.import_(2, stream.export(1))
        assert stream.export(2).model_version == 2  # Though version 1 has its hash.
        stream.feed(1, X[:2, 0])
    save_model(tmp_path / "m/1", "model", nn.GRU(3, 5))
    write_shares(tmp_path, {1: 1})
    with serve(tmp_path, f"--listen={first.address}"), stream:
        assert_equal(stream.feed(1, X[2:, 0]), gru(X)[0][2:, 0])
        with pytest.raises(rondo.SequenceError, match="is not served here"):
            stream.open(3)


def test_a_pipeline_has_the_main_version_of_its_member(tmp_path):
    save_versions(tmp_path, {number: nn.GRU(4, 2) for number in (1, 2)})
    stages = [{"frame": {"size": 4}}, {"model": "m"}]
    (tmp_path / "p.json").write_text(json.dumps({"sampleRate": 16000, "pipeline": stages}))
    with serve(tmp_path) as (_, client):
        for shares, main in (({1: 9, 2: 1}, 1), ({1: 1, 2: 1}, 2), ({1: 1}, 1)):
            write_shares(tmp_path, shares)
            assert client.reload() == []
            assert client.model("p").pipeline.members[0].version == main


def test_a_trained_version_waits_for_its_share_and_has_its_origins_config(tmp_path):
    save_versions(tmp_path, {1: nn.GRU(3, 5), 2: nn.GRU(3, 5), 3: nn.LSTM(3, 7)})
    (tmp_path / "m/2/config.json").write_text('{"after": [{"activation": "tanh"}]}')
    write_shares(tmp_path, {1: 9, 2: 1, 3: 0, 5: 0})
    with serve(tmp_path, "--allow-training", "--allow-publishing") as (_, client):
        wanted = {}
        for name, number in (("m", 4), ("m/2", 5)):
            with client.create_trainer(name, SGD) as trainer:
                trainer.step(X, torch.ones(6, 1, 5), loss="mse")
                assert trainer.publish() == number
                weights = {key: torch.from_numpy(own) for key, own in trainer.weights().items()}
                wanted[number] = torch.func.functional_call(nn.GRU(3, 5), weights, X)[0]
        assert takers(client, 10) == {1: 9, 2: 1}
        assert_equal(client.forward("m/5", X).y, wanted[5].tanh())
        with refused(StatusCode.NOT_FOUND, "is not served here"):
            client.forward("m/4", X)
        write_shares(tmp_path, {4: 1})
        client.reload()
        assert_equal(client.forward("m", X).y, wanted[4])


class LocalServers:
    """Two that share a folder. One is replaced with a handover, and the other with none."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._servers = [self._start(), self._start()]
        self.address = [server.address for server in self._servers]

    def _start(self, *flags):
        server = Server(self._folder, "--devices=cpu", "--poll-seconds=0.02", *flags)
        return self._stack.enter_context(server)

    def set_shares(self, shares):
        write_shares(self._folder, shares)

    def replace(self):
        for index, stop in enumerate((Server.terminate, Server.kill)):
            stop(self._servers[index])
            self._servers[index] = self._start(f"--listen={self.address[index]}")

    def metric(self, name, **labels):
        return [server.metric(name, **labels) for server in self._servers]


def test_streams_lose_nothing_in_a_canary_and_a_rollback_while_servers_change(tmp_path):
    modules = save_versions(tmp_path, make_versions())
    write_shares(tmp_path, {1: 1})
    with ExitStack() as stack:
        run_canary(LocalServers(tmp_path, stack), modules)
