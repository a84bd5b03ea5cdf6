"""Who may call over HTTP: tokens, certificates and pages of other origins."""

import shutil
import ssl

import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import HTTP, Server, certify, wait_until
from inference import inputs_of
from web import (
    TEXT,
    Reply,
    WebSocket,
    call,
    connect,
    frame_of,
    head_of,
    infer,
    request_of,
    upgrade_headers,
)

X = {"x": np.ones((2, 1, 3), np.float32)}
INFER, STREAM = "/v2/models/lstm/infer", "/v1/models/lstm/stream"
ANN, BOB, ADMIN = "a" * 16, "b" * 16, "c" * 16


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def guarded(small_models, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("access") / "tokens"
    tokens.write_text(f"ann infer {ANN}\nbob infer {BOB}\nroot admin {ADMIN}\n")
    flags = [f"--tokens={tokens}", "--max-caller-sequences=1", "--log-level=debug"]
    with Server(small_models, "--devices=cpu", HTTP, *flags) as server:
        yield server
        assert not any(token[:8] in server.log for token in (ANN, BOB, ADMIN))


def test_tokens_have_the_rights_that_they_have_over_grpc(guarded):
    for path in ("/", "/v2/health/live", "/v2/health/ready"):
        assert call(guarded, path).status == 200
    for path in ("/v2", "/v2/models/lstm", "/v2/models/lstm/ready", "/v1/models", "/v1/latency"):
        call(guarded, path).assert_error(401, "needs a token")
        assert call(guarded, path, headers=bearer(ADMIN)).status == 200
    infer(guarded, "lstm", X, bearer("d" * 16)).assert_error(401, "does not know")
    infer(guarded, "lstm", X, bearer(ADMIN)).assert_error(403, 'lacks the right "infer"')
    assert infer(guarded, "lstm", X, bearer(ANN)).status == 200
    with connect(guarded) as connection:  # The body is never sent.
        connection.sendall(head_of("POST", INFER, {"Content-Length": 10**6}))
        assert Reply(connection).headers["WWW-Authenticate"] == "Bearer"


def test_a_socket_shows_its_token_first(guarded):
    refused = call(guarded, STREAM, headers=upgrade_headers(**bearer(ADMIN)))
    refused.assert_error(403, "lacks the right")
    for first, code, cause in [
        (lambda s: s.say("open"), "UNAUTHENTICATED", "needs a token"),
        (lambda s: s.feed(X["x"]), "UNAUTHENTICATED", "needs a token"),
        (lambda s: s.say("token", token=ANN * 1000), "UNAUTHENTICATED", "needs a token"),
        (lambda s: s.say("token", token="d" * 16), "UNAUTHENTICATED", "does not know"),
        (lambda s: s.connection.sendall(frame_of(TEXT, ANN.encode())), "INVALID_ARGUMENT", "JSON"),
        (lambda s: s.say("token", token=ADMIN), "PERMISSION_DENIED", "lacks the right"),
    ]:
        with WebSocket(guarded, "lstm") as socket:
            first(socket)
            socket.assert_error(code, cause)


def test_a_callers_sequences_are_its_own_and_count_together(guarded):
    with WebSocket(guarded, "lstm") as first, WebSocket(guarded, "lstm", **bearer(ANN)) as second:
        first.say("token", token=ANN)
        first.open()
        second.say("open")
        second.assert_error("RESOURCE_EXHAUSTED", "--max-caller-sequences")
        start = {"sequence_id": 1, "sequence_start": True}
        infer(guarded, "lstm", X, bearer(ANN), **start).assert_error(429, "--max-caller-sequences")
        assert infer(guarded, "lstm", X, bearer(BOB), **start).status == 200
        assert infer(guarded, "lstm", X, bearer(ANN), sequence_id=1).status == 404
        end = {"sequence_id": 1, "sequence_end": True}
        assert infer(guarded, "lstm", X, bearer(BOB), **end).status == 200


def test_tls_checks_clients_names_them_as_grpc_does_and_follows_its_files(small_models, tmp_path):
    own, ann, bob, stranger, renewed = (certify(tmp_path, name) for name in "oabsr")
    (tmp_path / "clients").write_text(ann[0].read_text() + bob[0].read_text())

    def as_client(files, trusting=own):
        context = ssl.create_default_context(cafile=trusting[0])
        if files:
            context.load_cert_chain(*files)
        return context

    flags = [f"--tls-certificate={own[0]}", f"--tls-key={own[1]}"]
    flags.append(f"--tls-client-ca={tmp_path}/clients")
    with Server(small_models, "--devices=cpu", HTTP, *flags) as server:
        assert server.http_url.startswith("https://")
        for tls in (None, as_client(None), as_client(stranger)):
            with pytest.raises((ConnectionError, ssl.SSLError)):
                call(server, "/v2", tls=tls)
        with triton.InferenceServerClient(server.address, False, True, own[0], *ann[::-1]) as grpc:
            grpc.infer("lstm", inputs_of(X), sequence_id=1, sequence_start=True)
        assert infer(server, "lstm", X, tls=as_client(bob), sequence_id=1).status == 404
        long = np.ones((10_000, 1, 3), np.float32)
        end = {"sequence_id": 1, "sequence_end": True}
        y = infer(server, "lstm", {"x": long}, tls=as_client(ann), **end).outputs["y"]
        with WebSocket(server, "lstm", as_client(ann)) as socket:
            socket.open()
            np.testing.assert_allclose(socket.play([X["x"], long])["y"][2:], y[:, 0], atol=1e-6)
        old = as_client(ann)
        for new, file in zip(renewed, own, strict=True):
            shutil.copy(new, file)

        def is_renewed():
            try:
                return call(server, "/v2", tls=as_client(ann, renewed)).status == 200
            except ssl.SSLCertVerificationError:
                return False

        wait_until(is_renewed)
        with pytest.raises(ssl.SSLCertVerificationError):
            call(server, "/v2", tls=old)


def test_a_page_of_another_origin_is_refused_unless_it_is_allowed(small_models, guarded):
    def post(server, host, origin=None):
        headers = {"Host": host} | ({"Origin": origin} if origin else {}) | bearer(ANN)
        return call(server, INFER, request_of(X), headers)

    allow = "--http-allow-origin=https://app.example,http://proxy.example:81"
    with Server(small_models, "--devices=cpu", HTTP, allow) as server:
        for host in ("127.0.0.1:80", "localhost:9000", "[::1]:80", "proxy.example:81"):
            assert post(server, host, f"http://{host}").status == 200
        for origin in (
            "http://other.example",
            "null",
            "http://localhost:9001",
            "http://app.example",
        ):
            refused = post(server, "localhost:9000", origin)
            refused.assert_error(403, "--http-allow-origin")
            assert "Access-Control-Allow-Origin" not in refused.headers
            assert call(server, STREAM, headers=upgrade_headers(Origin=origin)).status == 403
        app = {"Origin": "https://app.example"}
        asked = app | {"Access-Control-Request-Headers": "authorization"}
        preflight = call(server, INFER, headers=asked, method="OPTIONS")
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        for reply in (preflight, infer(server, "lstm", X, app), infer(server, "other", X, app)):
            assert reply.headers["Access-Control-Allow-Origin"] == app["Origin"]
        with WebSocket(server, "lstm", **app) as socket:
            socket.open()
        # A name that its owner has pointed at this server.
        assert post(server, "rebound.example", "http://rebound.example").status == 403
        call(server, "/v1/models", headers={"Host": "rebound.example"}).assert_error(403, "host")
    assert post(guarded, "rondo.example", "http://rondo.example").status == 200
    assert post(guarded, "rondo.example", "http://other.example").status == 403
