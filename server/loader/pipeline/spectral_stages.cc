// The stages that work on each frame by itself.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "server/loader/onnx/import/fourier.h"
#include "server/loader/pipeline/stage.h"

namespace rondo::pipeline {
namespace {

using graph::Op;
using onnx::lowering::Transformed;

constexpr int64_t kMostFftSize = 1 << 14, kMostFftFactor = 1024, kMostBands = 1024;
constexpr double kLeastEnvelope = 1e-11;

bool IsSpectrum(const Signal& in) {
  return in.framing && in.framing->fft_size > 0 && in.width == 2 * in.framing->bins();
}

// `parts` is 2 for complex bins.
const Framing& NeedBins(const Signal& in, int64_t parts) {
  if (!in.framing || in.framing->fft_size == 0)
    Reject("it takes what comes of an stft stage, and gets {}", in.Text());
  if (in.width != parts * in.framing->bins()) {
    Reject("it takes {} x {} values in each frame, as the stft stage before it has, and gets {}",
           in.framing->bins(), parts, in.width);
  }
  return *in.framing;
}

Signal WithWidth(Signal signal, int64_t width) {
  signal.width = width;
  return signal;
}

// [rows, bins, 2].
Value Bins(Emitter& b, const Value& spectra) {
  return b.Reshape(spectra, {spectra.size(0), spectra.size(1) / 2, 2});
}

Value Rows(Emitter& b, const Value& x) { return b.Reshape(x, {x.size(0), x.size() / x.size(0)}); }

Value ComplexProduct(Emitter& b, const Value& x, const Value& y) {
  const auto part = [&](int64_t of_x, int64_t of_y) {
    return b.Times(b.Slice(x, 2, of_x, 1), b.Slice(y, 2, of_y, 1));
  };
  return b.Join({b.Minus(part(0, 0), part(1, 1)), b.Plus(part(0, 1), part(1, 0))}, 2);
}

// Slaney's scale is linear up to 1000 Hz.
constexpr double kKnee = 1000, kMelsAtKnee = 15;
constexpr double kLogStep = 0.06875177742094912;  // ln(6.4) / 27.

double MelsOf(double hertz, bool slaney) {
  if (!slaney) return 2595 * std::log10(1 + hertz / 700);
  return hertz < kKnee ? hertz / kKnee * kMelsAtKnee
                       : kMelsAtKnee + std::log(hertz / kKnee) / kLogStep;
}

double HertzOf(double mels, bool slaney) {
  if (!slaney) return 700 * (std::pow(10, mels / 2595) - 1);
  return mels < kMelsAtKnee ? mels / kMelsAtKnee * kKnee
                            : kKnee * std::exp((mels - kMelsAtKnee) * kLogStep);
}

// [bins, bands] of triangles.
std::vector<double> MelFilters(int64_t bins, double bin_hertz, int64_t bands, double low,
                               double high, bool slaney) {
  const auto edge = [&](int64_t index) {
    const double part = static_cast<double>(index) / static_cast<double>(bands + 1);
    return HertzOf(std::lerp(MelsOf(low, slaney), MelsOf(high, slaney), part), slaney);
  };
  std::vector<double> filters(bins * bands);
  for (int64_t band = 0; band < bands; ++band) {
    const double left = edge(band), centre = edge(band + 1), right = edge(band + 2);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const double at = static_cast<double>(bin) * bin_hertz;
      const double height =
          std::min((at - left) / (centre - left), (right - at) / (right - centre));
      filters[bin * bands + band] = std::max(0.0, height) * (slaney ? 2 / (right - left) : 1);
    }
  }
  return filters;
}

}  // namespace

Stage Stft(const Signal& in, const v1::FrameConfig& config) {
  const int64_t size = config.size(), length = config.fft_size() > 0 ? config.fft_size() : size;
  CheckRange("size", size, 2, kMostFftSize);
  CheckRange("fftSize", length, size, kMostFftSize);
  if (length / onnx::lowering::Factor(length) > kMostFftFactor)
    Reject(R"(its transform of {} has too large a factor; give it a power of two as "fftSize")",
           length);
  v1::FrameConfig cut = config;
  cut.clear_fft_size();
  if (cut.hop() == 0) cut.set_hop(std::max(config.size() / 4, 1U));
  if (cut.window().empty()) cut.set_window("hann");
  Stage frames = Frame(in, cut);
  Signal spectra = frames.results[0];
  const Framing framing{size, length, cut.window()};
  spectra.framing = framing;
  spectra.width = 2 * framing.bins();
  const auto transform = [=](Emitter& b, const Value& x) {
    const Value centred = b.Extract(x, 1, -((length - size) / 2), length);
    return Rows(b, Transformed(b, b.Trailing(centred, 1), {length, framing.bins()}));
  };
  return Chain(std::move(frames), Plain(Format("dft {}", length), spectra, transform));
}

Stage InverseDft(const Signal& in) {
  const int64_t size = NeedBins(in, 2).size, length = NeedBins(in, 2).fft_size;
  Signal frames = WithWidth(in, size);
  frames.framing = {size, 0, NeedBins(in, 2).window};
  return Plain("inverse_dft", frames, [=](Emitter& b, const Value& x) {
    const Value doubled = onnx::lowering::WithMirrors(b, Bins(b, x), length);
    const Value whole = Rows(b, Transformed(b, doubled, {length, length, 1, true}));
    return b.Slice(whole, 1, (length - size) / 2, size);
  });
}

// As torch.istft, it divides by the sum of the squared windows.
Stage Istft(const Signal& in) {
  const Framing& framing = NeedBins(in, 2);
  const int64_t hop = in.timing.hop;
  std::vector<double> window = Window(framing), envelope(hop);
  for (int64_t at = 0; at < framing.size; ++at) envelope[at % hop] += window[at] * window[at];
  if (std::ranges::min(envelope) < kLeastEnvelope) {
    Reject(
        "{} windows of {} samples that are {} apart lose some samples; give the stft stage a "
        "smaller hop",
        framing.window, framing.size, hop);
  }
  for (int64_t at = 0; at < framing.size; ++at) window[at] /= envelope[at % hop];
  Stage inverse = InverseDft(in);
  const Signal frames = inverse.results[0];
  const auto weigh = [window](Emitter& b, const Value& x) {
    return b.Times(x, Constant(b, {x.size(1)}, window));
  };
  return Chain(Chain(std::move(inverse), Plain("window", frames, weigh)), OverlapAdd(frames));
}

Stage Magnitude(const Signal& in, const v1::MagnitudeConfig& config) {
  const int64_t power = std::max(config.power(), 1U);
  CheckRange("power", power, 1, 2);
  return {Format("magnitude {}", power),
          {WithWidth(in, NeedBins(in, 2).bins())},
          [power](const Context& context, auto inputs, auto /*states*/) -> std::vector<Value> {
            Emitter& b = context.b;
            const Value bins = Bins(b, inputs[0]);
            const Value squares =
                b.Plus(b.Power(b.At(bins, 2, 0), 2), b.Power(b.At(bins, 2, 1), 2));
            if (power == 2) return {squares};
            if (context.weights == nullptr) return {b.Apply(Op::kSqrt, squares)};
            // As in PyTorch, silence has a gradient of zero.
            const Value silent = b.Equal(squares, 0.0);
            return {b.Where(silent, 0.0, b.Apply(Op::kSqrt, b.Where(silent, 1.0, squares)))};
          }};
}

Stage Mel(const Signal& in, const v1::MelConfig& config) {
  if (IsSpectrum(in)) {
    v1::MagnitudeConfig squared;
    squared.set_power(2);
    Stage powers = Magnitude(in, squared);
    Stage filters = Mel(powers.results[0], config);
    return Chain(std::move(powers), std::move(filters));
  }
  const Framing& framing = NeedBins(in, 1);
  const int64_t bands = config.bands(), bins = framing.bins();
  const auto rate = static_cast<double>(in.timing.rate);
  const double low = config.low(), high = config.high() == 0 ? rate / 2 : config.high();
  const bool slaney = config.scale() == "slaney",
             sound = low >= 0 && low < high && high <= rate / 2;
  CheckRange("bands", bands, 1, kMostBands);
  if (!sound)
    Reject("its bands are from {} to {} Hz; they need to rise within 0 to {}", low, high, rate / 2);
  if (!slaney && config.scale() != "htk" && !config.scale().empty())
    Reject("its scale is {}; there are htk and slaney", Quoted(config.scale()));
  Signal mels = WithWidth(in, bands);
  mels.framing = {framing.size, 0, framing.window};
  const double bin_hertz = rate / static_cast<double>(framing.fft_size);
  return Plain(Format("mel {} {} {} {}", bands, low, high, slaney ? "slaney" : "htk"), mels,
               [=](Emitter& b, const Value& x) {
                 const auto filters = MelFilters(bins, bin_hertz, bands, low, high, slaney);
                 return b.MatMul(x, Constant(b, {bins, bands}, filters));
               });
}

Stage Log(const Signal& in, const v1::LogConfig& config) {
  const double floor = config.floor() == 0 ? 1e-10 : config.floor();
  if (!std::isnormal(static_cast<float>(floor)) || floor < 0)
    Reject("its floor is {}; it needs to be above zero, and within the range of f32", floor);
  return Plain(Format("log {}", floor), in, [floor](Emitter& b, const Value& x) {
    return b.Apply(Op::kLog, b.Binary(Op::kMax, x, floor));
  });
}

Stage Multiply(const Signal& a, const Signal& b) {
  const bool swap = a.width < b.width;
  const Signal &wide = swap ? b : a, &narrow = swap ? a : b;
  const bool complex = IsSpectrum(wide) && IsSpectrum(narrow) && wide.width == narrow.width;
  const bool masks = IsSpectrum(wide) && 2 * narrow.width == wide.width;
  if (a.timing != b.timing || (!masks && narrow.width != wide.width && narrow.width != 1))
    Reject("it cannot multiply {} by {}", a.Text(), b.Text());
  return {
      "multiply", {wide}, [=](const Context& context, auto inputs, auto /*states*/) {
        Emitter& e = context.b;
        const Value &x = inputs[swap ? 1 : 0], &y = inputs[swap ? 0 : 1];
        if (complex) return std::vector{Rows(e, ComplexProduct(e, Bins(e, x), Bins(e, y)))};
        return std::vector{masks ? Rows(e, e.Times(Bins(e, x), e.Trailing(y, 1))) : e.Times(x, y)};
      }};
}

}  // namespace rondo::pipeline
