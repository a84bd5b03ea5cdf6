// Keeps the list of models fresh, asks for a token, and starts trials. Paths are relative, so that a
// proxy may serve the page under a prefix.

import {Latency} from "./latency.js";
import {about, ModelList, mostTelling, obstacle} from "./models.js";
import {byId, counted, setText} from "./text.js";
import {Trial} from "./trial.js";

const POLL_SECONDS = 1;

const latency = new Latency();
const list = new ModelList(byId("models"), choose);
let token = "";
let models = [];
let chosen = new URLSearchParams(location.hash.slice(1)).get("model");
let trial = null;

const chosenModel = () => models.find((model) => model.name === chosen);
const canTry = () => Boolean(chosenModel()) && !obstacle(chosenModel());

async function get(path) {
  const headers = token ? {Authorization: `Bearer ${token}`} : {};
  const response = await fetch(path, {headers, cache: "no-store", signal: AbortSignal.timeout(30_000)});
  if (!response.ok) throw Object.assign(new Error(), {status: response.status});
  return response.json();
}

function showConnection(text, broken = false) {
  setText(byId("connection"), text);
  byId("connection").classList.toggle("error", broken);
}

function askForToken(complaint) {
  setText(byId("login-error"), complaint);
  byId("login").hidden = false;
  byId("token").focus();
}

async function refresh() {
  const tried = token;
  try {
    models = (await get("v1/models")).models;
    latency.add(await get("v1/latency"));
  } catch (error) {
    if (error.status !== 401) return showConnection(error.status ? `The server answers ${error.status}` : "The server does not answer", true);
    showConnection("");
    if (tried === token) askForToken(token ? "The server does not know that token." : "");
    return;
  }
  const refused = models.filter((model) => model.refusal).length;
  showConnection(`Serving ${counted(models.length - refused, "model")}${refused ? `, ${refused} refused` : ""}`);
  if (!chosenModel() && !trial) chosen = mostTelling(models)?.name;
  show();
}

// While it waits for a token, the page asks nothing, so that it fills no log with refusals.
async function poll() {
  try {
    if (byId("login").hidden && !document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_SECONDS * 1000);
  }
}

function show() {
  const model = chosenModel();
  const absent = chosen ? "The server does not have this model any more." : "Put one into the server's folder, and it appears here.";
  list.show(models, chosen, latency);
  setText(byId("name"), chosen ?? "No models");
  setText(byId("about"), model ? about(model) : absent);
  setText(byId("obstacle"), model ? obstacle(model) : "");
  byId("obstacle").hidden = !model || canTry();
  byId("sources").hidden = !canTry();
  byId("rate-choice").hidden = Boolean(model?.pipeline);
  byId("main").hidden = false;
}

function closeTrial() {
  trial?.close();
  trial = null;
  setText(byId("error"), "");
}

function choose(name) {
  closeTrial();
  chosen = name;
  history.replaceState(null, "", `#${new URLSearchParams({model: name})}`);
  show();
}

async function startTrial(send) {
  if (!canTry()) return;
  closeTrial();
  const own = (trial = new Trial(chosenModel(), token, Number(byId("rate").value)));
  try {
    await send(own);
  } catch (error) {
    if (trial !== own) return;
    setText(byId("status"), "");
    setText(byId("error"), error.message);
    if (["UNAUTHENTICATED", "PERMISSION_DENIED"].includes(error.code)) askForToken("Trying a model needs a token with the right infer.");
  }
}

const tryFile = (file) => file && startTrial((own) => own.sendFile(file));

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  byId("login").hidden = true;
  refresh();
});
byId("choose").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", ({target}) => {
  tryFile(target.files[0]);
  target.value = ""; // So that the same file can be chosen again.
});
byId("record").addEventListener("click", () => startTrial((own) => own.sendMicrophone()));
byId("stop").addEventListener("click", () => trial.stop());

// The whole window takes a drop, since the browser would leave the page for a file that misses.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") tryFile(event.dataTransfer.files[0]);
  });
}

poll();
