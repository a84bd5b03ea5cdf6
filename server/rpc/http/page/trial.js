// Sends a file or the microphone through a model, and shows what comes back.

import {MOST_SECONDS, readSound} from "./files.js";
import {openMicrophone} from "./microphone.js";
import {Sequence} from "./sequence.js";
import {byId, duration, setText} from "./text.js";
import {Timeline} from "./timeline.js";
import {Track} from "./track.js";

const FILE_CHUNK_SECONDS = 0.1;

function outputTracks(model, rate) {
  if (model.pipeline) {
    return model.pipeline.outputs.map(({name, audio, startSeconds, rowSeconds}) =>
      new Track(audio ? {name, rate, audio} : {name, rate: 1 / rowSeconds, start: startSeconds}));
  }
  // A model that gives a value for each sample is taken to give sound.
  const audio = model.outputSize === model.frame;
  return [new Track({name: "y", rate: audio ? rate : rate / model.frame, audio})];
}

// It owns the status line, the Stop button and the timeline, until it is closed.
export class Trial {
  #model;
  #token;
  #statedRate;
  #microphone = null;
  #sequence = null;
  #timeline = null;
  #input = null;
  #stopped = false;
  #closed = false;

  // `statedRate` is the user's word for the rate of a model that is no pipeline.
  constructor(model, token, statedRate) {
    this.#model = model;
    this.#token = token;
    this.#statedRate = statedRate;
  }

  async sendFile(file) {
    this.#say(`Reading ${file.name}`);
    const {samples, rate} = await readSound(file, (own) => this.#chooseRate(own));
    if (this.#closed) return;
    const [seconds, began] = [samples.length / rate, performance.now()];
    this.#begin(rate, file.name.replace(/\.[^.]*$/, ""), `Streaming ${file.name}`, () => seconds);
    this.#input.append(samples);
    this.#timeline.update(seconds, 0);
    const size = Math.round(rate * FILE_CHUNK_SECONDS);
    for (let at = 0; at < samples.length; at += size) this.#sequence.feed(samples.subarray(at, at + size));
    this.#sequence.end();
    await this.#finish(() => `${file.name}: ${duration(seconds)} of sound in ${duration((performance.now() - began) / 1000)}`);
  }

  async sendMicrophone() {
    this.#say("Waiting for the microphone");
    const microphone = await openMicrophone((own) => this.#chooseRate(own));
    if (this.#closed) return microphone.close();
    const axis = () => 10 * 2 ** Math.ceil(Math.log2(Math.max(this.#seconds / 10, 1)));
    this.#microphone = microphone;
    this.#begin(microphone.rate, "microphone", "Listening", axis);
    this.#timeline.update(axis(), 0);
    const onSamples = (samples) => {
      if (!this.#microphone) return;
      this.#input.append(samples);
      this.#sequence.feed(samples);
      this.#timeline.update(axis(), this.#seconds);
      if (this.#seconds >= MOST_SECONDS) this.stop();
    };
    microphone.start(onSamples, () => this.stop());
    byId("stop").focus();
    await this.#finish(() => `The microphone: ${duration(this.#seconds)} of sound`);
  }

  // A recording ends, and its last outputs still come. Anything else is given up.
  stop() {
    if (this.#microphone) {
      this.#closeMicrophone();
      this.#sequence.end();
    } else {
      this.#stopped = true;
      this.#sequence.cancel();
    }
  }

  close() {
    this.#say("");
    this.#closed = true;
    byId("stop").hidden = true;
    this.#closeMicrophone();
    this.#sequence?.cancel();
    this.#timeline?.close();
  }

  get #seconds() {
    return this.#input.rows / this.#input.rate;
  }

  #chooseRate(own) {
    if (!this.#model.pipeline) return this.#statedRate;
    return own >= 8000 && own <= 48000 ? own : Number(this.#model.pipeline.sampleRate);
  }

  #say(text) {
    if (!this.#closed) setText(byId("status"), text);
  }

  #closeMicrophone() {
    this.#microphone?.close();
    this.#microphone = null;
  }

  #begin(rate, stem, status, axis) {
    const tracks = new Map(outputTracks(this.#model, rate).map((track) => [track.name, track]));
    this.#input = new Track({name: "input", rate, audio: true, input: true});
    this.#timeline = new Timeline(byId("timeline"), [this.#input, ...tracks.values()], stem);
    this.#sequence = new Sequence({
      model: this.#model.name,
      token: this.#token,
      sampleRate: this.#model.pipeline ? rate : undefined,
      onResuming: (resuming) => this.#say(resuming ? "The server has gone. Resuming as soon as one answers" : status),
      onOutputs: (outputs, position) => {
        for (const {name, shape, values} of outputs) {
          const track = tracks.get(name);
          track?.append(values, track.audio ? 1 : shape[1]);
        }
        this.#timeline.update(axis(), this.#microphone ? this.#seconds : position / rate);
      },
    });
    this.#say(status);
    byId("stop").hidden = false;
  }

  async #finish(summary) {
    try {
      await this.#sequence.finished;
      this.#say(this.#stopped ? "Stopped before the end" : summary());
    } finally {
      this.#closeMicrophone();
      if (!this.#closed) {
        const hadFocus = document.activeElement === byId("stop");
        byId("stop").hidden = true;
        this.#timeline.finish(this.#seconds || 1);
        if (hadFocus) byId("record").focus();
      }
    }
  }
}
