// Plays one audio track at a time.

export class Player {
  #context = null;
  #source = null;
  #buffers = new Map();
  #origin = 0; // The context's time at the track's beginning.
  track = null;

  get seconds() {
    return this.#context.currentTime - this.#origin;
  }

  play(track, seconds) {
    this.stop();
    this.#context ??= new AudioContext();
    if (!this.#buffers.has(track)) {
      const buffer = new AudioBuffer({length: track.rows, sampleRate: track.rate});
      buffer.copyToChannel(track.values, 0);
      this.#buffers.set(track, buffer);
    }
    this.#source = new AudioBufferSourceNode(this.#context, {buffer: this.#buffers.get(track)});
    this.#source.onended = () => this.stop();
    this.#source.connect(this.#context.destination);
    this.#source.start(0, seconds);
    this.#origin = this.#context.currentTime - seconds;
    this.track = track;
  }

  stop() {
    if (this.#source) Object.assign(this.#source, {onended: null}).stop();
    this.#source = this.track = null;
  }

  close() {
    this.stop();
    this.#context?.close();
  }
}
