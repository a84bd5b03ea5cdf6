// The microphone, as chunks of mono samples.

const REASONS = {
  NotAllowedError: "The browser was not allowed to use the microphone. Allow it in this site's settings.",
  NotFoundError: "The browser finds no microphone.",
  NotSupportedError: "This browser cannot record at the model's rate. Use a file, or put the model into a pipeline.",
};

// Gives {rate, start(onSamples, onLost), close()}. `chooseRate` gets the device's own.
export async function openMicrophone(chooseRate) {
  if (!isSecureContext) throw new Error("Browsers give the microphone only to a page on HTTPS or on localhost.");
  let stream, context;
  const close = () => {
    for (const track of stream?.getTracks() ?? []) track.stop();
    if (context && context.state !== "closed") context.close().catch(() => {});
  };
  try {
    // The model is to hear what the microphone does, and not the browser's own cleaning.
    const audio = {echoCancellation: false, noiseSuppression: false, autoGainControl: false};
    stream = await navigator.mediaDevices.getUserMedia({audio});
    context = new AudioContext();
    const rate = chooseRate(context.sampleRate);
    if (rate !== context.sampleRate) {
      context.close();
      context = new AudioContext({sampleRate: rate});
    }
    await context.audioWorklet.addModule("recorder.js");
    const source = context.createMediaStreamSource(stream);
    const recorder = new AudioWorkletNode(context, "recorder", {numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit"});
    const start = (onSamples, onLost) => {
      recorder.port.onmessage = ({data}) => onSamples(data);
      stream.getAudioTracks()[0].onended = onLost;
      source.connect(recorder);
    };
    return {rate, start, close};
  } catch (error) {
    close();
    throw new Error(REASONS[error.name] ?? `The microphone did not open: ${error.message}`);
  }
}
