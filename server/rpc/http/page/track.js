// The values of the input or of one output. Row k is of the time from start + k / rate.

export class Track {
  #buffer = new Float32Array(1024);
  #length = 0;
  width = 1;
  // Of the finite values.
  least = Infinity;
  most = -Infinity;

  constructor({name, rate, start = 0, audio = false, input = false}) {
    Object.assign(this, {name, rate, start, audio, input});
  }

  get values() {
    return this.#buffer.subarray(0, this.#length);
  }

  get rows() {
    return this.#length / this.width;
  }

  rowAt(seconds) {
    return Math.floor((seconds - this.start) * this.rate);
  }

  append(values, width = 1) {
    if (values.length === 0) return;
    const length = this.#length + values.length;
    if (length > this.#buffer.length) {
      const larger = new Float32Array(Math.max(length, 2 * this.#buffer.length));
      larger.set(this.values);
      this.#buffer = larger;
    }
    this.#buffer.set(values, this.#length);
    this.#length = length;
    this.width = width;
    for (const value of values) {
      if (!Number.isFinite(value)) continue;
      if (value < this.least) this.least = value;
      if (value > this.most) this.most = value;
    }
  }
}
