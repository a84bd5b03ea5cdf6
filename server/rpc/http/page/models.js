// What the page says of a model, given its ModelInfo, and the list of them.

import {counted, duration, fromTemplate, joined, setText} from "./text.js";

function engineOf(model) {
  if (model.refusal) return "refused";
  if (model.placements.some((own) => own.forwardKernel.startsWith("onnxruntime"))) return "ONNX Runtime";
  return model.pipeline ? "pipeline" : model.engine;
}

const tensors = (list) => list.map(({name, shape}) => `${name} [${shape.map((size) => (size < 0 ? "any" : size)).join(", ")}]`).join(", ");

export function about(model) {
  if (model.refusal) return "The server has refused this model.";
  if (!model.pipeline) return `Takes ${tensors(model.inputs)}. Gives ${tensors(model.outputs)}.`;
  const {members, sampleRate, delaySeconds} = model.pipeline;
  const parts = members.map((own) => own.model).join(", ") || "built-in stages";
  return joined(`A pipeline of ${parts}`, `${sampleRate / 1000} kHz`, `${duration(delaySeconds)} of delay`);
}

// Why the page cannot send the model sound. Empty where it can.
export function obstacle(model) {
  if (model.refusal) return model.refusal;
  if (model.pipeline) return "";
  const cannot = (reason) => `This page cannot try it, since ${reason}`;
  if (!model.streamable) return cannot("it does not take one stream of values. " +
    "If it takes a frame or a spectrum at a time, put it into a pipeline.");
  if (model.held.length > 0) return cannot(`each sequence needs ${tensors(model.held)}, and the page sends only sound.`);
  if (Number(model.vocabularySize) > 0) return cannot("it takes token ids, and the page sends only sound.");
  if (Number(model.frame) > 0) return "";
  return cannot('nothing says that it takes sound. If it takes samples, give its config a "frame". ' +
    "If it takes spectra or other features, put it into a pipeline.");
}

// The model to show first: the one with the most to see.
export function mostTelling(models) {
  const score = (model) => (model.refusal ? -1 : obstacle(model) ? 0 : 1 + (model.pipeline?.outputs.length ?? 0));
  return models.reduce((best, model) => (score(model) > score(best) ? model : best), models[0]);
}

// Rows change in place, so that they keep the focus.
export class ModelList {
  #element;
  #rows = new Map();

  constructor(element, onChoice) {
    this.#element = element;
    element.addEventListener("change", ({target}) => onChoice(target.value));
  }

  show(models, chosen, latency) {
    const wasEmpty = this.#rows.size === 0;
    const names = new Set(models.map((model) => model.name));
    for (const [name, row] of this.#rows) {
      if (names.has(name)) continue;
      row.remove();
      this.#rows.delete(name);
    }
    models.forEach((model, index) => {
      if (!this.#rows.has(model.name)) this.#rows.set(model.name, fromTemplate("model-template"));
      const row = this.#rows.get(model.name);
      fill(row, model, latency.describe(model.name));
      Object.assign(row.querySelector("input"), {value: model.name, checked: model.name === chosen});
      const there = this.#element.children[index] ?? null;
      if (there !== row) this.#element.insertBefore(row, there);
    });
    if (wasEmpty) this.#rows.get(chosen)?.scrollIntoView({block: "nearest"});
  }
}

function fill(row, model, {busy, text}) {
  const served = [model, ...model.otherVersions];
  const live = served.reduce((sum, own) => sum + Number(own.sequences), 0);
  const versions = `${served.length > 1 ? "versions" : "version"} ${served.map((own) => own.version).join(", ")}`;
  const devices = model.placements.map((own) => own.device).join(", ");
  const place = joined(versions, devices, model.precision, live > 0 && counted(live, "sequence"));
  row.classList.toggle("refused", Boolean(model.refusal));
  setText(row.querySelector(".name"), model.name);
  setText(row.querySelector(".engine"), engineOf(model));
  setText(row.querySelector(".place"), model.refusal || place);
  setText(row.querySelector(".latency"), model.refusal ? "" : text);
  row.querySelector(".latency").classList.toggle("busy", busy);
}
