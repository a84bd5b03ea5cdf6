"""The Python client's unary calls: arrays of every kind, errors, addresses and credentials."""

import asyncio
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import PROGRAMS, Server, assert_close, run, save_model
from safetensors.torch import load_file

import rondo


@pytest.fixture
def client(server):
    with rondo.Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def lstm(small_models):
    module = torch.nn.LSTM(3, 5, 2).double()
    module.load_state_dict(load_file(small_models / "lstm.safetensors"))
    return module


@pytest.fixture(scope="module")
def nobody(small_models):
    """An address where no server listens any more."""
    with Server(small_models, "--devices=cpu") as gone:
        return gone.address


def test_forward_and_backward_equal_pytorchs(client, lstm):
    x, h0, c0 = (torch.randn(shape).double() for shape in ((4, 2, 3), (2, 2, 5), (2, 2, 5)))
    y, (hn, cn) = lstm(x.requires_grad_(), (h0.requires_grad_(), c0.requires_grad_()))
    reply = client.forward("lstm", x, h0=h0, c0=c0)
    assert_close({"y": reply.y, "hn": reply.hn, "cn": reply.cn}, {"y": y, "hn": hn, "cn": cn})
    assert (reply.execution.model_version, reply.tape) == (1, None)

    given = {"dy": torch.randn_like(y), "dhn": torch.randn_like(hn), "dcn": torch.randn_like(cn)}
    leaves = {"dx": x, "dh0": h0, "dc0": c0} | {f"grad.{n}": w for n, w in lstm.named_parameters()}
    want = torch.autograd.grad((y, hn, cn), list(leaves.values()), list(given.values()))
    got = client.backward("lstm", x, h0=h0, c0=c0, **given).gradients
    assert_close(got, dict(zip(leaves, want, strict=True)))
    assert list(client.backward("lstm", x, gradients="dx").gradients) == ["dx"]


@pytest.mark.parametrize(
    ("dtype", "replied"),
    [(dtype, dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
    + [(torch.float8_e4m3fn, torch.float32)],
)
def test_tensors_of_any_float_type_and_stride_come_back_as_tensors(client, dtype, replied):
    x = torch.randn(3, 2, 8).to(dtype).permute(2, 1, 0)[::2]
    y = client.forward("lstm", x).y
    want = client.forward("lstm", x.float().contiguous()).y
    assert y.dtype == replied
    assert y.equal(want.to(replied))


@pytest.mark.parametrize(
    ("dtype", "replied"),
    [("f2", "f2"), ("f4", "f4"), (">f4", "f4"), ("f8", "f8"), ("g", "f8"), ("bfloat16",) * 2],
)
def test_arrays_of_any_float_type_and_stride_come_back_as_arrays(client, dtype, replied):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    x = torch.randn(3, 2, 4).numpy().astype(dtype).T[::-1]
    y = client.forward("lstm", x).y
    assert (y.dtype, y.flags.writeable) == (np.dtype(replied), True)
    assert (y == client.forward("lstm", x.astype("f4", order="C")).y.astype(replied)).all()


def test_token_ids_and_lengths_are_integers_of_any_kind(client):
    ids = [[1, 2, 3], [4, 5, 9]]
    want = client.forward("words", torch.tensor(ids).T, lengths=torch.tensor([3, 1]))
    assert want.cn is None
    assert want.y[0].all()
    assert not want.y[1:, 1].any()
    for given in (ids, np.array(ids, "u1"), np.array(ids, "i2"), np.array(ids, "i4")):
        y = client.forward("words", given, lengths=(3, 1), batch_first=True).y
        assert (y == want.y.numpy().swapaxes(0, 1)).all()
    assert client.forward("words", np.zeros((0, 2), int)).y.shape == (0, 2, 5)


def test_errors_carry_the_servers_code_and_message(client):
    with pytest.raises(rondo.RondoError, match=r"^x has shape \[4, 2, 9\]") as raised:
        client.forward("lstm", np.ones((4, 2, 9)))
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.code, copy.message) == (StatusCode.INVALID_ARGUMENT, str(raised.value))
    with pytest.raises(rondo.RondoError, match='no model "other"') as raised:
        client.model("other")
    assert raised.value.code == StatusCode.NOT_FOUND
    with pytest.raises(TypeError, match="h0 holds complex128"):
        client.forward("lstm", np.ones((4, 2, 3)), h0=np.ones((2, 2, 5), complex))
    client.close()
    with pytest.raises(ValueError, match="the client is closed"):
        client.models()


def test_models_are_listed_reloaded_and_refused_with_the_reason(tmp_path):
    save_model(tmp_path, "gru", torch.nn.GRU(3, 5))
    with Server(tmp_path, "--devices=cpu", "--poll-seconds=0") as server:
        client = rondo.Client(server.address)
        assert client.reload() == []
        save_model(tmp_path, "plain", torch.nn.RNN(3, 5))
        assert "activation" in client.reload()[0]
        assert list(client.models()) == ["gru", "plain"]
        assert client.model("gru").hidden_size == 5
        with pytest.raises(rondo.RondoError, match="activation"):
            client.model("plain")


def test_large_messages_work_and_past_the_limit_are_refused_by_name(small_models):
    with Server(small_models, "--devices=cpu", "--max-message-bytes=12MiB") as server:
        client = rondo.Client(server.address)
        assert client.forward("lstm", np.ones((220, 1000, 3))).y.nbytes > 5 << 20
        with pytest.raises(rondo.RondoError, match="--max-message-bytes"):
            client.forward("lstm", np.ones((530, 1000, 3)))


def test_a_call_tries_each_address_and_names_the_one_that_fails(server, nobody, monkeypatch):
    for _ in range(8):  # The first address is chosen at random.
        assert "lstm" in rondo.Client([nobody, server.address]).models()
    monkeypatch.setenv("RONDO_SERVER", nobody)
    with pytest.raises(rondo.RondoError, match=f'no answer from the server at "{nobody}"'):
        rondo.Client().models()
    for bad in ("", "a:1,", "http://a:1"):
        with pytest.raises(ValueError, match="HOST:PORT"):
            rondo.Client(bad)


def test_a_silent_server_runs_into_the_timeout_or_a_cancellation(server):
    async def give_up():
        await asyncio.wait_for(rondo.AsyncClient(server.address).models(), 0.05)

    with server.stopped():
        with pytest.raises(rondo.RondoError, match="no answer") as raised:
            rondo.Client(server.address, timeout=0.05).models()
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(give_up())
    assert raised.value.code == StatusCode.DEADLINE_EXCEEDED


def test_the_asyncio_client_gives_the_same_answers_side_by_side(client, server):
    xs = torch.randn(20, 4, 2, 3)

    async def main():
        async with rondo.AsyncClient(server.address) as own:
            with pytest.raises(rondo.RondoError, match='no model "other"'):
                await own.forward("other", xs[0])
            return await asyncio.gather(
                *(own.backward("lstm", x, dy=torch.ones(4, 2, 5)) for x in xs)
            )

    for x, reply in zip(xs, asyncio.run(main()), strict=True):
        assert_close(reply.gradients, client.backward("lstm", x, dy=torch.ones(4, 2, 5)).gradients)


def test_every_kind_of_call_carries_the_token_over_mutual_tls(small_models, tmp_path, tool):
    for name in ("server", "client"):
        made = run(
            *[tool("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-subj", f"/CN={name}"],
            *["-pkeyopt", "ec_paramgen_curve:P-256", "-addext", f"subjectAltName=DNS:{name}.test"],
            *["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"],
        )
        assert made.returncode == 0, made.stderr
    token = "0123456789abcdef\n"  # As a file gives it.
    (tmp_path / "tokens").write_text(f"user infer,gradients,train {token}")
    files = {"tls-certificate": "server.pem", "tls-key": "server.key"}
    files |= {"tls-client-ca": "client.pem", "tokens": "tokens"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    trust = {"root_certificates": tmp_path / "server.pem", "server_name": "server.test"}
    own = {"certificate": (tmp_path / "client.pem").read_bytes(), "key": f"{tmp_path}/client.key"}
    tls = rondo.Tls(**trust, **own)

    with Server(small_models, "--devices=cpu", "--allow-training", *flags) as server:
        with rondo.Client(server.address, token=token, tls=tls) as client:
            assert "lstm" in client.models()
            assert client.stream("lstm").send(opens=[1]).errors == {}
            assert client.create_trainer("lstm", rondo.Optimizer(kind="sgd")).weights()
        assert "lstm" in asyncio.run(
            rondo.AsyncClient(server.address, token=token, tls=tls).models()
        )
        stranger = rondo.Client(server.address, tls=tls)
        for call in (stranger.models, lambda: stranger.stream("lstm").open(1)):
            with pytest.raises(rondo.RondoError) as raised:
                call()
            assert raised.value.code == StatusCode.UNAUTHENTICATED
        for lacking in (None, rondo.Tls(**trust), rondo.Tls(**own)):
            with pytest.raises(rondo.RondoError, match="no answer"):
                rondo.Client(server.address, token=token, tls=lacking).models()


def test_bad_credentials_are_refused_without_showing_them():
    with pytest.raises(ValueError, match=r"^the token needs to be printable") as raised:
        rondo.Client(token="top secret")
    assert "secret" not in str(raised.value)
    with pytest.raises(ValueError, match="both a certificate and a key"):
        rondo.Tls(key=b"-----BEGIN ")
    with pytest.raises(ValueError, match="root_certificates is not PEM"):
        rondo.Tls(root_certificates=b"\x30\x82")


def test_the_package_has_the_servers_version():
    assert rondo.__version__ in run(PROGRAMS / "rondo-server", "--version").stdout.split()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_gets_an_error_in_place_of_a_call_that_never_ends(server, client):
    def child():
        for own in (client, rondo.Client(server.address)):
            with pytest.raises(RuntimeError, match="spawn"):
                own.models()
        with pytest.raises(RuntimeError, match="spawn"), client, stream:
            stream.open(2)

    stream = client.stream("lstm")
    stream.open(1)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    with stream:
        assert stream.feed(1, torch.ones(2, 3)).any()
    assert stream.resumptions == 0
