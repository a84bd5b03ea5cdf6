// Reads sound files, and saves tracks.

const MOST_BYTES = 256 << 20;
const REMEDY = "Use the command \"rondo stream\", which takes any length.";
// The page keeps all that it plots.
export const MOST_SECONDS = 600;

// A WAV file's rate, which the browser's decoder does not tell. Where it has 16-bit samples, also those.
function parseWav(bytes) {
  const view = new DataView(bytes);
  const tag = (at) => String.fromCharCode(...new Uint8Array(bytes.slice(at, at + 4)));
  const wav = {};
  if (tag(0) !== "RIFF" || tag(8) !== "WAVE") return wav;
  let is16Bits = false;
  for (let at = 12, size; at + 8 <= bytes.byteLength; at += 8 + size + (size % 2)) {
    size = Math.min(view.getUint32(at + 4, true), bytes.byteLength - at - 8);
    if (tag(at) === "fmt ") {
      wav.channels = view.getUint16(at + 10, true);
      wav.rate = view.getUint32(at + 12, true);
      is16Bits = view.getUint16(at + 8, true) === 1 && view.getUint16(at + 22, true) === 16 && wav.channels > 0;
    }
    if (tag(at) === "data") return is16Bits ? {...wav, pcm: new Int16Array(bytes, at + 8, size >> 1)} : wav;
  }
  return wav;
}

// Browsers scale 16-bit samples each in its own way. This is the server's.
function mixPcm({pcm, channels}) {
  const samples = new Float32Array(Math.floor(pcm.length / channels));
  for (let k = 0; k < samples.length * channels; k++) samples[Math.floor(k / channels)] += pcm[k] / 32768 / channels;
  return samples;
}

async function decode(bytes, rate) {
  const sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(bytes);
  const samples = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const [own, share] = [sound.getChannelData(channel), 1 / sound.numberOfChannels];
    for (let k = 0; k < own.length; k++) samples[k] += own[k] * share;
  }
  return samples;
}

// Gives {samples, rate}, with the channels averaged. `chooseRate` gets the file's own, where that is known.
export async function readSound(file, chooseRate) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is too large for this page. ${REMEDY}`);
  const noSound = new Error(`This browser finds no sound in ${file.name}. Try a WAV, FLAC, Ogg or MP3 file.`);
  let samples, rate;
  try {
    const bytes = await file.arrayBuffer();
    const wav = parseWav(bytes);
    rate = chooseRate(wav.rate);
    samples = wav.pcm && wav.rate === rate ? mixPcm(wav) : await decode(bytes, rate);
  } catch {
    throw noSound;
  }
  if (samples.length === 0) throw noSound;
  if (samples.length > MOST_SECONDS * rate) throw new Error(`${file.name} is longer than this page's ${MOST_SECONDS / 60} minutes. ${REMEDY}`);
  return {samples, rate};
}

function asWav({values, rate}) {
  const samples = new Int16Array(values.length);
  for (let k = 0; k < values.length; k++) samples[k] = Math.max(-32768, Math.min(Math.round(values[k] * 32768), 32767));
  const [u16, u32] = [Uint16Array, Uint32Array].map((Type) => (...numbers) => Type.from(numbers));
  const [pcm, channels, bytes] = [1, 1, 2];
  const format = ["fmt ", u32(16), u16(pcm, channels), u32(rate, rate * bytes), u16(bytes, 8 * bytes)];
  return new Blob(["RIFF", u32(36 + samples.byteLength), "WAVE", ...format, "data", u32(samples.byteLength), samples], {type: "audio/wav"});
}

function asCsv({values, width, rows, start, rate}) {
  const lines = [`seconds,${Array.from({length: width}, (_, k) => `value_${k}`)}\n`];
  for (let row = 0; row < rows; row++) {
    // Nine digits keep every bit of an f32.
    const cells = Array.from(values.subarray(row * width, (row + 1) * width), (value) => Number(value.toPrecision(9)));
    lines.push(`${Number((start + row / rate).toFixed(6))},${cells}\n`);
  }
  return new Blob(lines, {type: "text/csv"});
}

export function save(track, stem) {
  const href = URL.createObjectURL(track.audio ? asWav(track) : asCsv(track));
  Object.assign(document.createElement("a"), {href, download: `${stem}.${track.audio ? "wav" : "csv"}`}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
