// One live sequence over a WebSocket, which outlives its server. docs/http.md has the protocol.

const MOST_UNANSWERED = 4;
const CHUNKS_PER_SNAPSHOT = 100;
const PATIENCE_SECONDS = 60;
// A browser does not tell a page why.
const NO_SOCKET = "The page could not open a WebSocket. The server is gone, a proxy does not pass WebSockets on, " +
  `or the server needs --http-allow-origin ${location.origin}.`;

function parseResult(data) {
  const start = 4 + new DataView(data).getUint32(0, true);
  const result = JSON.parse(new TextDecoder().decode(data.slice(4, start)));
  for (const output of result.outputs) output.values = new Float32Array(data, start + output.offset, output.size / 4);
  return result;
}

export class Sequence {
  #options;
  #socket = null;
  #retry;
  #resolve;
  #reject;

  #snapshot = null;
  #kept = []; // The chunks after the snapshot, each with the position that follows it.
  #fed = 0;
  #heard = 0; // The position up to which the caller has had the outputs.
  #ending = false;
  #lostAt = null; // When a server first went, since the last new outputs.

  // Of the present socket.
  #opened = false;
  #sent = 0; // How many of the kept chunks.
  #unanswered = 0;
  #sinceSnapshot = 0;
  #sentEnd = false;

  // Takes {model, token, sampleRate, onOutputs(outputs, position), onResuming(bool)}. Only a pipeline takes a rate.
  constructor(options) {
    this.#options = options;
    // Settles after the last outputs, a cancellation or an error, which has the server's `code`.
    this.finished = new Promise((resolve, reject) => ([this.#resolve, this.#reject] = [resolve, reject]));
    this.#connect();
  }

  // Takes a Float32Array, which the caller then leaves as it is.
  feed(samples) {
    if (samples.length === 0) return;
    this.#fed += samples.length;
    this.#kept.push({samples, position: this.#fed});
    this.#sendMore();
  }

  end() {
    this.#ending = true;
    this.#sendMore();
  }

  cancel() {
    this.#disconnect();
    this.#resolve();
  }

  #connect() {
    const {model, token, sampleRate} = this.#options;
    const url = new URL(`v1/models/${encodeURIComponent(model)}/stream`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#sent = this.#unanswered = this.#sinceSnapshot = 0;
    this.#sentEnd = false;
    this.#socket = Object.assign(new WebSocket(url), {
      binaryType: "arraybuffer",
      onopen: () => {
        if (token) this.#say({op: "token", token});
        this.#say({op: "open", ...(this.#snapshot ? {snapshot: this.#snapshot} : {sample_rate: sampleRate})});
      },
      onmessage: ({data}) => (typeof data === "string" ? this.#onText(JSON.parse(data)) : this.#onResult(parseResult(data))),
      onclose: () => {
        if (this.#snapshot) this.#resume("The connection broke, and the server has not come back.");
        else this.#fail(NO_SOCKET);
      },
    });
  }

  #disconnect() {
    clearTimeout(this.#retry);
    this.#opened = false;
    if (this.#socket) Object.assign(this.#socket, {onopen: null, onmessage: null, onclose: null}).close();
    this.#socket = null;
  }

  #say(message) {
    this.#socket.send(JSON.stringify(message));
  }

  #sendMore() {
    if (!this.#opened) return;
    while (this.#sent < this.#kept.length && this.#unanswered < MOST_UNANSWERED) {
      this.#socket.send(this.#kept[this.#sent++].samples);
      this.#unanswered++;
      if (++this.#sinceSnapshot % CHUNKS_PER_SNAPSHOT === 0) this.#say({op: "snapshot"});
    }
    if (this.#ending && !this.#sentEnd && this.#sent === this.#kept.length) {
      this.#say({op: "end"});
      this.#sentEnd = true;
    }
  }

  #onText(message) {
    if (message.op === "error") return this.#onError(message);
    const before = this.#kept.length;
    this.#snapshot = message.snapshot;
    this.#kept = this.#kept.filter((chunk) => chunk.position > message.position);
    this.#sent -= before - this.#kept.length;
    if (message.op !== "opened") return;
    this.#opened = true;
    this.#options.onResuming(false);
    this.#sendMore();
  }

  #onResult({position, end, outputs}) {
    if (end || position > this.#heard) {
      this.#heard = position;
      this.#lostAt = null;
      this.#options.onOutputs(outputs, position);
    }
    if (end) return this.cancel();
    this.#unanswered--;
    this.#sendMore();
  }

  #onError({code, error}) {
    // Another replica may have the room or the version that this one lacks.
    const refusedHere = this.#snapshot && !this.#opened && ["RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"].includes(code);
    if (code === "UNAVAILABLE" || refusedHere) this.#resume(`The server says: ${error}`);
    else this.#fail(`The server says: ${error}`, code);
  }

  #resume(reason) {
    this.#lostAt ??= performance.now();
    const waited = performance.now() - this.#lostAt;
    if (waited > PATIENCE_SECONDS * 1000) return this.#fail(reason);
    this.#disconnect();
    this.#options.onResuming(true);
    this.#retry = setTimeout(() => this.#connect(), Math.min(100 + waited / 2, 2000));
  }

  #fail(message, code) {
    this.#disconnect();
    this.#reject(Object.assign(new Error(message), {code}));
  }
}
