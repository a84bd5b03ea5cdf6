// The tracks of one trial, one above the other, with their time axis, a cursor and their buttons.

import {save} from "./files.js";
import {Player} from "./player.js";
import {MOST_LINES, Plot} from "./plot.js";
import {counted, fromTemplate, rounded, setText, span} from "./text.js";

// The least of 1, 2, 5, 10, 20 and so on, or of their tenths, that reaches a positive value.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= value);
}

// Audio shares one scale, so that its loudness compares. Probabilities get 0 to 1.
function scaleOf(track, tracks) {
  if (track.audio) {
    const peak = Math.max(0.1, ...tracks.filter((own) => own.audio).flatMap((own) => [-own.least, own.most]));
    const limit = Math.ceil(peak * 10) / 10;
    return [-limit, limit];
  }
  const {least, most} = track;
  if (least >= 0 && most <= 1) return [0, 1];
  const step = roundUp((most - least || Math.abs(most)) / 10);
  const low = Math.floor(least / step) * step;
  return [low, Math.max(Math.ceil(most / step) * step, low + step)];
}

export class Timeline {
  #element;
  #tracks;
  #figures;
  #axis = fromTemplate("axis-template");
  #slider = this.#axis.querySelector("input");
  #player = new Player();
  #resizes = new ResizeObserver(() => this.#drawSoon());
  #closed = new AbortController();
  #frame = 0;
  #seconds = 1;
  #cursor = 0;

  // Saved files have names that begin with `stem`.
  constructor(element, tracks, stem) {
    this.#element = element;
    this.#tracks = tracks;
    this.#figures = tracks.map((track) => this.#makeFigure(track, stem));
    element.replaceChildren(...this.#figures.map((own) => own.figure), this.#axis);
    this.#slider.addEventListener("input", () => this.#seek(this.#slider.valueAsNumber));
    this.#resizes.observe(element);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#drawSoon(), {signal: this.#closed.signal});
  }

  // Shows what the tracks have, on an axis of `seconds`.
  update(seconds, cursor) {
    this.#seconds = seconds;
    this.#cursor = cursor;
    this.#drawSoon();
  }

  // The tracks get no more, so they can be heard and saved.
  finish(seconds) {
    for (const {figure, track} of this.#figures) {
      for (const button of figure.querySelectorAll("button")) button.disabled = track.rows === 0;
    }
    this.update(seconds, 0);
  }

  close() {
    this.#closed.abort();
    this.#resizes.disconnect();
    this.#player.close();
    cancelAnimationFrame(this.#frame);
    this.#element.replaceChildren();
  }

  #makeFigure(track, stem) {
    const figure = fromTemplate("track-template");
    const part = (selector) => figure.querySelector(selector);
    figure.classList.toggle("audio", track.audio);
    figure.classList.toggle("input", track.input);
    setText(part(".name"), track.name);
    part("canvas").setAttribute("aria-label", `A plot of ${track.name} over time`);
    part(".play").hidden = !track.audio;
    part(".play").addEventListener("click", () => this.#togglePlaying(track));
    setText(part(".save"), track.audio ? "Save WAV" : "Save CSV");
    part(".save").addEventListener("click", () => save(track, `${stem}-${track.name}`));
    part("canvas").addEventListener("click", (event) => this.#seek((event.offsetX / event.target.clientWidth) * this.#seconds));
    return {figure, part, track, plot: new Plot(part("canvas"), track)};
  }

  // Going from one track to another keeps the time, so that the ear can compare them.
  #togglePlaying(track) {
    if (this.#player.track === track) this.#player.stop();
    else this.#player.play(track, track.rowAt(this.#cursor + 0.05) < track.rows ? this.#cursor : 0);
    this.#drawSoon();
  }

  #seek(seconds) {
    this.#cursor = seconds;
    if (this.#player.track) this.#player.play(this.#player.track, seconds);
    this.#drawSoon();
  }

  #drawSoon() {
    if (!this.#closed.signal.aborted) this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    this.#frame = 0;
    if (this.#player.track) {
      this.#cursor = this.#player.seconds;
      this.#drawSoon();
    }
    this.#element.style.setProperty("--cursor", this.#cursor / this.#seconds);
    this.#drawAxis();
    for (const {part, track, plot} of this.#figures) {
      const [low, high] = scaleOf(track, this.#tracks);
      const labels = track.width > MOST_LINES ? ["value 0", `value ${track.width - 1}`] : [rounded(low, 6), rounded(high, 6)];
      plot.paint(this.#seconds, low, high);
      setText(part(".low"), labels[0]);
      setText(part(".high"), labels[1]);
      setText(part(".play"), this.#player.track === track ? "Pause" : "Play");
      part(".readout").replaceChildren(...this.#readout(track, low, high));
    }
  }

  #readout(track, low, high) {
    if (track.audio) return [`${track.rate / 1000} kHz`];
    if (track.width > MOST_LINES) return [`${counted(track.width, "value")}, shaded from ${rounded(low)} to ${rounded(high)}`];
    const row = Math.min(track.rowAt(this.#cursor), track.rows - 1);
    if (row < 0) return [];
    const values = Array.from(track.values.subarray(row * track.width, (row + 1) * track.width), (value, k) => {
      const element = span(rounded(value));
      element.style.color = `var(--series-${k})`;
      return element;
    });
    return [...values, span(`at ${this.#cursor.toFixed(2)} s`)];
  }

  #drawAxis() {
    this.#slider.max = this.#seconds;
    this.#slider.value = this.#cursor;
    this.#slider.setAttribute("aria-valuetext", `${this.#cursor.toFixed(2)} seconds`);
    const step = roundUp((this.#seconds * 64) / Math.max(this.#element.clientWidth, 64));
    const ticks = Array.from({length: Math.floor(this.#seconds / step) + 1}, (_, k) => {
      const tick = span(`${rounded(k * step)} s`);
      tick.style.left = `${(100 * k * step) / this.#seconds}%`;
      return tick;
    });
    this.#axis.querySelector(".ticks").replaceChildren(...ticks);
  }
}
