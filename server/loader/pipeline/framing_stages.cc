// The stages that work along time, and so hold samples from step to step.
#include <algorithm>

#include "base/format.h"
#include "server/loader/pipeline/stage.h"
#include "server/model/resampler.h"

namespace rondo::pipeline {
namespace {

using onnx::lowering::CeilDiv;
using onnx::lowering::FloorDiv;

constexpr int64_t kMostFrameSamples = 1 << 20, kMostResamplerWeights = 1 << 22;
constexpr int64_t kMostOverlaps = 64;

void NeedAudio(const Signal& in) {
  if (!in.is_audio()) Reject("it takes audio, and gets {}", in.Text());
}

// A stage whose `build` sees the last `rows` rows of earlier steps in front of its input.
Stage WithHistory(Stage stage, int64_t rows, int64_t width) {
  if (rows == 0) return stage;
  stage.states = {ZeroState({rows, width})};
  stage.build = [build = std::move(stage.build), rows](const Context& context, auto inputs,
                                                       auto states) {
    const std::vector all = {context.b.Join({states[0], inputs[0]}, 0)};
    states[0] = context.b.Slice(all[0], 0, inputs[0].size(0), rows);
    return build(context, all, {});
  };
  return stage;
}

// From [samples, 1] to [count, size], for all the windows that fit.
Value Windows(Emitter& b, const Value& audio, int64_t size, int64_t hop) {
  return b.Windows(b.At(audio, 1, 0), 0, (audio.size(0) - size) / hop + 1, hop, size, 1);
}

// The frames at their places, summed. Those that lie far enough apart are added together.
Value Overlapped(Emitter& b, const Value& frames, int64_t hop, std::optional<Value> sum) {
  const int64_t rows = frames.size(0), size = frames.size(1), apart = CeilDiv(size, hop);
  const int64_t length = (rows - 1) * hop + size;
  if (sum) sum = b.Extract(*sum, 0, 0, length);
  for (int64_t first = 0; first < std::min(rows, apart); ++first) {
    const Value some = b.Extract(b.Slice(frames, 0, first, CeilDiv(rows - first, apart), apart), 1,
                                 0, apart * hop);
    const Value placed = b.Extract(b.Reshape(some, {some.size()}), 0, -first * hop, length);
    sum = sum ? b.Plus(*sum, placed) : placed;
  }
  return sum.value_or(frames);
}

}  // namespace

// A product makes `up` outputs of each `down` inputs. They lag by a whole number of samples, and
// by enough that none reads past those inputs.
Stage Resample(const Signal& in, int64_t rate) {
  NeedAudio(in);
  CheckRange("rate", rate, Pipeline::kLowestRate, Pipeline::kHighestRate);
  std::string identity = Format("resample {}", rate);
  if (rate == in.timing.rate)
    return Plain(identity, in, [](Emitter&, const Value& x) { return x; });
  const Resampler resampler(in.timing.rate, rate);
  const int64_t up = resampler.up(), down = resampler.down();
  const int64_t lag = CeilDiv((in.timing.lag + resampler.reach()) * up, down);
  const int64_t first = in.timing.lag * up - lag * down;  // Where output 0 lies, times `up`.
  const int64_t history = resampler.reach() - 1 - FloorDiv(first, up), taps = history + down;
  if (up * taps > kMostResamplerWeights) {
    Reject(
        "the rates {} and {} have too small a common divisor; let sequences state their own "
        "sample_rate instead",
        in.timing.rate, rate);
  }
  Stage stage = Plain(identity, {{rate, 1, lag}}, [=](Emitter& b, const Value& audio) {
    std::vector<float> weights(b.Reserve({taps, up}));
    for (int64_t at = 0; at < taps * up; ++at)
      weights[at] = resampler.Weight(first + at % up * down - (at / up - history) * up);
    const Value blocks =
        b.MatMul(Windows(b, audio, taps, down), b.Floats({taps, up}, std::move(weights)));
    return b.Reshape(blocks, {blocks.size(), 1});
  });
  stage.unit = down;
  return WithHistory(std::move(stage), history, 1);
}

Stage Frame(const Signal& in, const v1::FrameConfig& config) {
  NeedAudio(in);
  const int64_t size = config.size(), hop = config.hop() > 0 ? config.hop() : size;
  CheckRange("size", size, 1, kMostFrameSamples);
  CheckRange("hop", hop, 1, size);
  if (config.fft_size() > 0) Reject(R"("fftSize" is for an stft stage)");
  const Framing framing{size, 0, config.window().empty() ? "none" : config.window()};
  Stage stage = Plain(Format("frame {} {} {}", size, hop, framing.window),
                      {{in.timing.rate, hop, in.timing.lag}, size, framing},
                      [=, window = Window(framing)](Emitter& b, const Value& audio) {
                        Value frames = Windows(b, audio, size, hop);
                        if (framing.window == "none") return frames;
                        return b.Times(frames, Constant(b, {size}, window));
                      });
  stage.unit = hop;
  return WithHistory(std::move(stage), size - hop, 1);
}

Stage OverlapAdd(const Signal& in) {
  const auto [rate, hop, lag] = in.timing;
  if (!in.framing || in.width != in.framing->size) {
    Reject("it takes frames of the size that was cut{}, and gets {}",
           in.framing ? Format(", which is {}", in.framing->size) : "", in.Text());
  }
  if (in.width > kMostOverlaps * hop)
    Reject("more than {} frames overlap; cut them with a larger hop", kMostOverlaps);
  const int64_t tail = in.width - hop;
  Stage stage{"overlap_add",
              {{{rate, 1, lag + tail}}},
              [hop, tail](const Context& context, auto inputs, auto states) {
                Emitter& b = context.b;
                const int64_t samples = inputs[0].size(0) * hop;
                const Value sum = Overlapped(b, inputs[0], hop,
                                             tail > 0 ? std::optional(states[0]) : std::nullopt);
                if (tail > 0) states[0] = b.Slice(sum, 0, samples, tail);
                return std::vector{b.Unsqueeze(b.Slice(sum, 0, 0, samples), 1)};
              }};
  if (tail > 0) stage.states = {ZeroState({tail})};
  return stage;
}

Stage Delay(const Signal& in, int64_t rows) {
  Signal late = in;
  late.timing.lag += rows * in.timing.hop;
  const auto earliest = [rows](Emitter& b, const Value& all) {
    return b.Slice(all, 0, 0, all.size(0) - rows);
  };
  return WithHistory(Plain(Format("delay {}", rows), late, earliest), rows, in.width);
}

}  // namespace rondo::pipeline
