// Reads sound files, and saves tracks.

const MOST_BYTES = 256 << 20;
const REMEDY = "Use `rondo stream`, which takes any length.";
// The page keeps all that it plots.
export const MOST_SECONDS = 600;

// The rate in a WAV file's header. The browser's decoder does not tell it.
function wavRate(bytes) {
  const view = new DataView(bytes);
  const tag = (at) => String.fromCharCode(...new Uint8Array(bytes.slice(at, at + 4)));
  if (tag(0) !== "RIFF" || tag(8) !== "WAVE") return undefined;
  for (let at = 12; at + 16 <= bytes.byteLength; ) {
    if (tag(at) === "fmt ") return view.getUint32(at + 12, true);
    const size = view.getUint32(at + 4, true);
    at += 8 + size + (size % 2);
  }
  return undefined;
}

// Gives {samples, rate}, with the channels averaged. `chooseRate` gets the file's own, where that is known.
export async function readSound(file, chooseRate) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is too large for this page. ${REMEDY}`);
  let sound;
  try {
    const bytes = await file.arrayBuffer();
    sound = await new OfflineAudioContext(1, 1, chooseRate(wavRate(bytes))).decodeAudioData(bytes);
  } catch {
    throw new Error(`This browser finds no sound in ${file.name}. Try a WAV, FLAC, Ogg or MP3 file.`);
  }
  if (sound.duration > MOST_SECONDS) throw new Error(`${file.name} is longer than this page's ${MOST_SECONDS / 60} minutes. ${REMEDY}`);
  const samples = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const [own, share] = [sound.getChannelData(channel), 1 / sound.numberOfChannels];
    for (let k = 0; k < own.length; k++) samples[k] += own[k] * share;
  }
  return {samples, rate: sound.sampleRate};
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
