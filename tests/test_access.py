"""TLS, tokens and their rights, and what keeps callers apart."""

import re

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from grpc import StatusCode
from harness import (
    FREE_PORTS,
    PROGRAMS,
    RefusedError,
    Server,
    certify,
    replace_file,
    run,
    wait_until,
)
from inference import infer, inputs_of
from tritonclient.utils import InferenceServerException

import rondo

RIGHTS = {"a": "infer,gradients,train", "b": "infer,gradients,train", "i": "infer", "o": "admin"}
X = np.full((2, 1, 3), 0.123456, np.float32)


def token(name):
    return f"secret-of-{name}-0123456789"


def lines(rights):
    return "".join(f"{name} {own} {token(name)}\n" for name, own in rights.items())


def bearer(name):
    return {"headers": {"authorization": f"Bearer {token(name)}"}}


def code_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except rondo.RondoError as error:
        return error.code
    return StatusCode.OK


@pytest.fixture(scope="module")
def guarded(small_models, tmp_path_factory):
    file = tmp_path_factory.mktemp("access") / "tokens"
    file.write_text("\ufeff# NAME RIGHTS TOKEN\n\n" + lines(RIGHTS), newline="\r\n")
    flags = ["--devices=cpu", "--allow-training", "--max-caller-sequences=2", "--log-level=debug"]
    flags += [f"--checkpoints={file.parent}"]
    with Server(small_models, f"--tokens={file}", *flags) as server:
        server.client = lambda name: rondo.Client(server.address, token=name and token(name))
        yield server
        assert "secret" not in server.log + server.metrics_page()
        assert "0.1234" not in server.log


def open_one(client):
    with client.stream("lstm") as stream:
        stream.open(1)


@pytest.mark.parametrize("name", [None, "stranger", "i", "o", "a"])
def test_each_call_needs_its_right(guarded, name):
    with guarded.client(name) as client:
        for right, call in (
            ("", client.models),
            ("infer", lambda: client.forward("lstm", X)),
            ("infer", lambda: client.infer("lstm", {"x": X})),
            ("infer", lambda: open_one(client)),
            ("gradients", lambda: client.backward("lstm", X)),
            ("train", client.trainers),
            ("admin", client.reload),
            ("admin", lambda: client.explain("lstm")),
        ):
            want = StatusCode.OK if right in RIGHTS.get(name, "") else StatusCode.PERMISSION_DENIED
            assert code_of(call) == (want if name in RIGHTS else StatusCode.UNAUTHENTICATED), right


def test_the_open_inference_protocol_needs_a_token_but_for_health(guarded):
    assert infer(guarded, "lstm", {"x": X}, **bearer("i"))["y"].shape == (2, 1, 5)
    with triton.InferenceServerClient(guarded.address) as client:
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="needs a token"):
            client.get_model_repository_index()
        errors = []
        client.start_stream(lambda result, error: errors.append(error), **bearer("o"))
        assert 'lacks the right "infer"' in str(wait_until(lambda: errors)[0])
    with pytest.raises(InferenceServerException, match='lacks the right "infer"'):
        infer(guarded, "lstm", {"x": X}, **bearer("o"))


def test_no_caller_reaches_anothers_tape_trainer_or_sequence(guarded):
    with guarded.client("a") as a, guarded.client("b") as b, guarded.client("i") as i:
        tape = a.forward("lstm", X, keep_tape=True).tape
        assert code_of(b.backward, "lstm", tape=tape) == StatusCode.NOT_FOUND
        assert code_of(a.backward, "lstm", tape=tape) == StatusCode.OK
        assert i.forward("lstm", X, keep_tape=True).tape is None
        trainer = a.create_trainer("lstm", rondo.Optimizer(kind="sgd"))
        assert b.trainers() == []
        assert code_of(trainer.publish) == StatusCode.PERMISSION_DENIED
        call = ["-d", f'{{"trainer": "{trainer.info.id}"}}', guarded.address]
        header = ["-plaintext", "-H", f"authorization: Bearer {token('b')}"]
        assert (
            "NotFound"
            in run("grpcurl", *header, *call, "rondo.v1.TrainingService/GetWeights").stderr
        )
    infer(guarded, "lstm", {"x": X}, sequence_id=5, sequence_start=True, **bearer("a"))
    with pytest.raises(InferenceServerException, match="not open"):
        infer(guarded, "lstm", {"x": X}, sequence_id=5, **bearer("b"))
    infer(guarded, "lstm", {"x": X}, sequence_id=5, sequence_end=True, **bearer("a"))


def test_each_caller_has_its_own_checkpoints(guarded):
    with guarded.client("a") as a, guarded.client("b") as b:
        with a.create_trainer("lstm", rondo.Optimizer(kind="sgd")) as trainer:
            trainer.save_checkpoint("mine")
        assert code_of(b.resume_trainer, "lstm", "mine") == StatusCode.NOT_FOUND
        assert code_of(b.resume_trainer, "lstm", "../a/mine") == StatusCode.INVALID_ARGUMENT
        a.resume_trainer("lstm", "mine").delete()


def test_the_python_client_reads_the_commands_variables(guarded, monkeypatch, tmp_path):
    monkeypatch.setenv("RONDO_SERVER", guarded.address)
    monkeypatch.setenv("RONDO_TOKEN", token("i"))
    assert code_of(rondo.Client().reload) == StatusCode.PERMISSION_DENIED
    (tmp_path / "token").write_text(token("o") + "\n")
    monkeypatch.setenv("RONDO_TOKEN_FILE", str(tmp_path / "token"))
    assert code_of(rondo.Client().reload) == StatusCode.OK
    monkeypatch.setenv("RONDO_TLS", "1")  # This server has none.
    assert code_of(rondo.Client().reload) == StatusCode.UNAVAILABLE


def test_a_callers_sequences_count_against_it_alone(guarded):
    with guarded.client("a") as a, guarded.client("b") as b, a.stream("lstm") as stream:
        stream.open(1, 2)
        with pytest.raises(InferenceServerException, match="--max-caller-sequences"):
            infer(guarded, "lstm", {"x": X}, sequence_id=5, sequence_start=True, **bearer("a"))
        assert code_of(open_one, a) == StatusCode.RESOURCE_EXHAUSTED
        open_one(b)
        stream.close(1)
        open_one(a)


def test_tokens_follow_their_file_unless_it_is_bad(small_models, tmp_path, monkeypatch):
    file = tmp_path / "tokens"
    file.write_text(lines({"a": "infer"}))
    (tmp_path / "mine").write_text(token("b") + "\n")
    monkeypatch.setenv("RONDO_TOKEN", token("a"))
    with Server(small_models, "--devices=cpu", f"--tokens={file}") as server:
        replace_file(file, f"{token('b')} b infer\n")
        wait_until(lambda: "line 1 has an unknown right" in server.log)
        server.call("stream", "lstm", {"x": X})
        replace_file(file, lines({"b": "infer"}))
        wait_until(lambda: "the tokens have changed" in server.log)
        server.rondo("models", "--token-file", tmp_path / "mine")
        assert (
            "does not know" in run(PROGRAMS / "rondo", "models", "--server", server.address).stderr
        )
        assert "secret" not in server.log


def test_mutual_tls_names_its_callers_and_leaves_the_probes_open(small_models, tmp_path):
    own, first, second, stranger = (certify(tmp_path, name) for name in ("own", "a", "b", "c"))
    (tmp_path / "ca").write_text(first[0].read_text() + second[0].read_text())
    flags = [f"--tls-certificate={own[0]}", f"--tls-key={own[1]}", f"--tls-client-ca={tmp_path}/ca"]
    with Server(small_models, "--devices=cpu", "--probe-listen=127.0.0.1:0", *flags) as server:

        def client(certificate=None, key=None):
            tls = rondo.Tls(root_certificates=own[0], certificate=certificate, key=key)
            return rondo.Client(server.address, tls=tls)

        tape = client(*first).forward("lstm", X, keep_tape=True).tape
        assert code_of(client(*second).backward, "lstm", tape=tape) == StatusCode.NOT_FOUND
        assert code_of(client(*first).backward, "lstm", tape=tape) == StatusCode.OK
        for refused in (client(), client(*stranger), rondo.Client(server.address)):
            assert code_of(refused.models) == StatusCode.UNAVAILABLE
        with pytest.raises(rondo.RondoError, match="may need TLS"):
            rondo.Client(server.address).models()
        with pytest.raises(RefusedError, match="may need TLS"):
            server.rondo("models")
        mine = ["--tls-ca", own[0], "--tls-certificate", first[0], "--tls-key", first[1]]
        assert server.call("stream", "lstm", {"x": torch.ones(2, 1, 3)}, *mine)["y"].any()
        files = {
            "root_certificates": own[0],
            "certificate_chain": first[0],
            "private_key": first[1],
        }
        with triton.InferenceServerClient(server.address, ssl=True, **files) as secure:
            assert secure.infer("lstm", inputs_of({"x": X})).as_numpy("y").any()
        probes = re.search(r"probes on (\S+)", server.log)[1]
        assert (
            "SERVING" in run("grpcurl", "-plaintext", probes, "grpc.health.v1.Health/Check").stdout
        )
        assert code_of(rondo.Client(probes).models) == StatusCode.UNIMPLEMENTED


def test_a_new_certificate_serves_once_its_key_is_there_too(small_models, tmp_path):
    (certificate, key), new = certify(tmp_path, "old"), certify(tmp_path, "new")
    old_authority, new_authority = certificate.read_bytes(), new[0].read_bytes()
    flags = ["--devices=cpu", f"--tls-certificate={certificate}"]
    done = run(
        PROGRAMS / "rondo-server",
        f"--models={small_models}",
        *FREE_PORTS,
        *flags,
        f"--tls-key={new[1]}",
    )
    assert done.returncode == 1
    assert "not the certificate's private key" in done.stderr
    with Server(small_models, *flags, f"--tls-key={key}") as server:

        def call(authority):
            with rondo.Client(server.address, tls=rondo.Tls(root_certificates=authority)) as client:
                return code_of(client.models)

        new[0].rename(certificate)
        wait_until(lambda: "stay as they were" in server.log)
        assert call(old_authority) == StatusCode.OK
        new[1].rename(key)
        wait_until(lambda: "certificates have changed" in server.log)
        assert (call(old_authority), call(new_authority)) == (StatusCode.UNAVAILABLE, StatusCode.OK)
