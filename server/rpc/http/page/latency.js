// Recent latency, from the differences between readings of the server's histograms.

import {duration, joined, rounded} from "./text.js";

const WINDOW_SECONDS = 10;

// A model's single calls and its streams' messages, as one histogram.
const combined = ({requests, chunks}) => ({
  seconds: requests.seconds + chunks.seconds,
  counts: requests.counts.map((count, k) => count + chunks.counts[k]),
});

const sum = (values) => values.reduce((a, b) => a + b, 0);

export class Latency {
  #bounds = [];
  #readings = [];

  // Takes the reply of /v1/latency.
  add({bounds, models}) {
    const time = performance.now() / 1000;
    const histograms = new Map(models.map((model) => [model.name, combined(model)]));
    const fell = ([name, earlier]) => histograms.get(name)?.counts.some((count, k) => count < earlier.counts[k]);
    // Counts that fall are of another server.
    if ([...(this.#readings.at(-1)?.histograms ?? [])].some(fell)) this.#readings = [];
    this.#readings = [...this.#readings.filter((own) => time - own.time <= WINDOW_SECONDS), {time, histograms}];
    this.#bounds = bounds;
  }

  // Gives {busy, text}.
  describe(name) {
    const readings = this.#readings.filter((own) => own.histograms.has(name));
    const [first, last] = [readings[0], readings.at(-1)].map((own) => own?.histograms.get(name));
    if (!last || sum(last.counts) === 0) return {busy: false, text: "no calls yet"};
    const recent = {seconds: last.seconds - first.seconds, counts: last.counts.map((count, k) => count - first.counts[k])};
    if (sum(recent.counts) === 0) return {busy: false, text: joined(this.#summary(last), "idle")};
    const rate = sum(recent.counts) / (readings.at(-1).time - readings[0].time);
    return {busy: true, text: joined(this.#summary(recent), `${rounded(rate, 2)}/s`)};
  }

  #summary({seconds, counts}) {
    const total = sum(counts);
    let seen = 0;
    const bound = this.#bounds[counts.findIndex((count) => (seen += count) >= 0.99 * total)];
    const tail = bound === undefined ? `p99 > ${duration(this.#bounds.at(-1))}` : `p99 ≤ ${duration(bound)}`;
    return joined(`mean ${duration(seconds / total)}`, tail);
  }
}
