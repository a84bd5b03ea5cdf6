// Paints a track on a canvas, a column of pixels at a time, so that new rows cost only their own columns.

// A track with more values in a row is painted as shades, with its first value at the bottom.
export const MOST_LINES = 4;

export class Plot {
  #canvas;
  #context;
  #track;
  #view = "";
  #nextColumn = 0;

  constructor(canvas, track) {
    this.#canvas = canvas;
    this.#context = canvas.getContext("2d");
    this.#track = track;
  }

  // The canvas spans `seconds` from left to right, and the values from `low` to `high`.
  paint(seconds, low, high) {
    const canvas = this.#canvas;
    const track = this.#track;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
    const style = getComputedStyle(canvas);
    const colors = [style.color, ...[1, 2, 3].map((k) => style.getPropertyValue(`--series-${k}`))];
    const view = [width, height, seconds, low, high, ...colors].join();
    if (view !== this.#view) {
      Object.assign(canvas, {width, height});
      this.#view = view;
      this.#nextColumn = 0;
    }
    const share = (value) => (value - low) / (high - low);
    for (let x = this.#nextColumn; x < width; x++) {
      const first = Math.max(track.rowAt((x * seconds) / width), 0);
      const last = track.rowAt(((x + 1) * seconds) / width);
      if (first >= track.rows) break;
      this.#nextColumn = x; // Later rows may belong to it too.
      if (last < 0) continue;
      this.#context.clearRect(x, 0, 1, height);
      const ranges = rangesOf(track, first, Math.min(last + 1, track.rows));
      if (track.width > MOST_LINES) this.#paintShades(x, ranges.map(([, most]) => share(most)), colors[0]);
      else ranges.forEach((range, k) => this.#paintLine(x, range.map(share), colors[k]));
    }
  }

  #paintLine(x, [least, most], color) {
    if (least > most) return;
    const context = this.#context;
    const {height} = this.#canvas;
    const thickness = (this.#track.audio ? 1 : 2) * devicePixelRatio;
    const [top, bottom] = [most, least].map((share) => (1 - share) * (height - thickness));
    context.fillStyle = color;
    if (!this.#track.audio && this.#track.width === 1) {
      context.globalAlpha = 0.14;
      context.fillRect(x, bottom, 1, height - bottom);
    }
    context.globalAlpha = 1;
    context.fillRect(x, top, 1, bottom - top + thickness);
  }

  #paintShades(x, shares, color) {
    const context = this.#context;
    const {height} = this.#canvas;
    context.fillStyle = color;
    for (let y = 0; y < height; y++) {
      const first = Math.floor((y * shares.length) / height);
      const end = Math.max(Math.floor(((y + 1) * shares.length) / height), first + 1);
      context.globalAlpha = shares.slice(first, end).reduce((a, b) => Math.max(a, b), 0) ** 2;
      context.fillRect(x, height - 1 - y, 1, 1);
    }
  }
}

// For each value of a row, its [least, most] over some rows.
function rangesOf({values, width}, first, end) {
  return Array.from({length: width}, (_, k) => {
    let [least, most] = [Infinity, -Infinity];
    for (let at = first * width + k; at < end * width; at += width) {
      if (values[at] < least) least = values[at];
      if (values[at] > most) most = values[at];
    }
    return [least, most];
  });
}
