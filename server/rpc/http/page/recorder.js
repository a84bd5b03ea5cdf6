// Runs on the browser's audio thread, and posts the microphone's samples in chunks of 20 ms.

class Recorder extends AudioWorkletProcessor {
  #chunk = new Float32Array(Math.round(sampleRate / 50));
  #filled = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#chunk[this.#filled++] = sample;
      if (this.#filled < this.#chunk.length) continue;
      this.port.postMessage(this.#chunk);
      this.#filled = 0;
    }
    return true;
  }
}

registerProcessor("recorder", Recorder);
