"""Plain clients of HTTP and of the WebSocket, which can also break the rules."""

import http.client
import json
import os
import socket
import struct

import numpy as np
from tritonclient.utils import np_to_triton_dtype

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
TYPES = {"f32": np.float32, "i16": np.int16}


def connect(server, tls=None):
    host, port = server.http_address.split(":")
    plain = socket.create_connection((host, int(port)), timeout=120)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(plain, server_hostname=host) if tls else plain


def head_of(method, path, headers=None, version="1.1"):
    lines = "".join(f"{k}: {v}\r\n" for k, v in ({"Host": "127.0.0.1"} | (headers or {})).items())
    return f"{method} {path} HTTP/{version}\r\n{lines}\r\n".encode()


class Reply:
    def __init__(self, connection, method="GET"):
        with http.client.HTTPResponse(connection, method=method) as response:
            response.begin()
            self.status, self.headers, self.body = response.status, response.msg, response.read()

    @property
    def json(self):
        def refuse(word):
            raise ValueError(f"{word} is no JSON")

        size = int(self.headers.get("Inference-Header-Content-Length", len(self.body)))
        return json.loads(self.body[:size], parse_constant=refuse)

    @property
    def outputs(self):
        assert self.status == 200, self.body
        found, at = {}, int(self.headers.get("Inference-Header-Content-Length", 0))
        for output in self.json["outputs"]:
            kind = output["datatype"].replace("FP", "float").lower()
            if "data" in output:
                values = np.array(output["data"], kind)
            else:
                size = output["parameters"]["binary_data_size"]
                values, at = np.frombuffer(self.body[at : at + size], kind), at + size
            found[output["name"]] = values.reshape(output["shape"])
        return found

    def assert_error(self, status, cause):
        assert (self.status, cause in self.json["error"]) == (status, True), self.body


def send(connection, path, body=None, headers=None, method=None):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    method = method or ("GET" if body is None else "POST")
    length = {} if body is None else {"Content-Length": len(body)}
    connection.sendall(head_of(method, path, length | (headers or {})) + (body or b""))


def call(server, path, body=None, headers=None, method=None, tls=None):
    with connect(server, tls) as connection:
        send(connection, path, body, headers, method)
        return Reply(connection, method)


def tensor(name, array, **more):
    datatype = np_to_triton_dtype(array.dtype)
    return {"name": name, "datatype": datatype, "shape": array.shape} | (
        more or {"data": array.ravel().tolist()}
    )


def request_of(arrays, **parameters):
    return {"inputs": [tensor(*item) for item in arrays.items()], "parameters": parameters}


def infer(server, model, arrays, headers=None, tls=None, **parameters):
    body = request_of(arrays, **parameters)
    return call(server, f"/v2/models/{model}/infer", body, headers, tls=tls)


def upgrade_headers(**more):
    key = {"Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==", "Sec-WebSocket-Version": 13}
    return {"Connection": "Upgrade", "Upgrade": "websocket"} | key | more


def frame_of(kind, payload, last=True, size=None):
    size = len(payload) if size is None else size
    if size < 126:
        length = bytes([0x80 | size])
    else:
        length = struct.pack(">BH", 0xFE, size) if size < 65536 else struct.pack(">BQ", 0xFF, size)
    mask = os.urandom(4)
    data = np.frombuffer(payload, np.uint8)
    masked = data ^ np.frombuffer(mask * (len(data) // 4 + 1), np.uint8)[: len(data)]
    return bytes([last << 7 | kind]) + length + mask + masked.tobytes()


class WebSocket:
    def __init__(self, server, model, tls=None, **headers):
        self.connection = connect(server, tls)
        send(self.connection, f"/v1/models/{model}/stream", headers=upgrade_headers(**headers))
        self._file = self.connection.makefile("rb")
        assert self._file.readline().split()[1] == b"101"
        accepted = http.client.parse_headers(self._file)["Sec-WebSocket-Accept"]
        assert accepted == "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.connection.close()

    def say(self, op, **keys):
        self.connection.sendall(frame_of(TEXT, json.dumps({"op": op, **keys}).encode()))

    def feed(self, values):
        self.connection.sendall(frame_of(BINARY, values.tobytes()))

    def open(self, **keys):
        self.say("open", **keys)
        opened = self.receive()
        assert opened["op"] == "opened", opened
        return opened

    def read_frame(self):
        """Its kind and its payload, or None at the end."""
        if not (head := self._file.read(2)):
            return None
        size = head[1] if head[1] < 126 else int.from_bytes(self._file.read(2 + head[1] % 2 * 6))
        return head[0] & 15, self._file.read(size)

    def receive(self):
        """A result's `outputs` are arrays by name. A close is its code."""
        kind, payload = self.read_frame()
        if kind == PING:
            self.connection.sendall(frame_of(PONG, payload))
            return self.receive()
        if kind == CLOSE:
            self.connection.sendall(frame_of(CLOSE, payload))
            return int.from_bytes(payload[:2])
        if kind == TEXT:
            return json.loads(payload)
        start = 4 + int.from_bytes(payload[:4], "little")
        result, arrays = json.loads(payload[4:start]), {}
        for output in result["outputs"]:
            first = start + output["offset"]
            assert first % 8 == 0
            values = np.frombuffer(payload[first : first + output["size"]], TYPES[output["type"]])
            arrays[output["name"]] = values.reshape(output["shape"])
        return result | {"outputs": arrays}

    def play(self, chunks):
        """Sends them and the end, and returns each output whole."""
        for chunk in chunks:
            self.feed(chunk)
        self.say("end")
        results = [self.receive() for _ in range(len(chunks) + 1)]
        assert [result["end"] for result in results] == [False] * len(chunks) + [True]
        assert self.receive() == 1000
        return joined(results)

    def assert_error(self, code, cause):
        said = self.receive()
        assert (said["op"], said["code"], cause in said["error"]) == ("error", code, True), said
        assert self.receive() == (1012 if code == "UNAVAILABLE" else 1008)


def joined(results):
    parts = [result["outputs"] for result in results]
    return {n: np.concatenate([p[n] for p in parts if n in p]) for n in set().union(*parts)}
