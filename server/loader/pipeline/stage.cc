#include "server/loader/pipeline/stage.h"

#include <cmath>
#include <numbers>

#include "base/text.h"

namespace rondo::pipeline {

std::string Signal::Text() const {
  if (is_audio()) return Format("audio at {} Hz", timing.rate);
  return Format("{} value{} for every {} samples at {} Hz", width, width == 1 ? "" : "s",
                timing.hop, timing.rate);
}

std::string Describe(const v1::StageConfig& stage, int number) {
  const auto* kind = v1::StageConfig::descriptor()->FindFieldByNumber(stage.kind_case());
  return Format("stage {} ({}{})", number, kind == nullptr ? "empty" : kind->json_name(),
                stage.has_model() ? " " + Quoted(stage.model()) : "");
}

Stage Plain(std::string identity, Signal result,
            std::function<Value(Emitter&, const Value&)> build) {
  return {std::move(identity),
          {std::move(result)},
          [build = std::move(build)](const Context& context, auto inputs, auto /*states*/) {
            return std::vector{build(context.b, inputs[0])};
          }};
}

Stage Chain(Stage first, Stage second) {
  first.identity += "; " + second.identity;
  first.results = std::move(second.results);
  first.build = [one = std::move(first.build), two = std::move(second.build),
                 own = first.states.size()](const Context& context, auto inputs, auto states) {
    return two(context, one(context, inputs, states.first(own)), states.subspan(own));
  };
  first.states.insert(first.states.end(), second.states.begin(), second.states.end());
  return first;
}

StatePort ZeroState(Shape shape) { return {{"samples", DType::kF32, std::move(shape)}}; }

void CheckRange(std::string_view key, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    Reject("its {} is {}; it needs to be from {} to {}", Quoted(key), value, least, most);
}

std::vector<double> Window(const Framing& framing) {
  const std::string& name = framing.window;
  if (name != "none" && name != "hann" && name != "sqrt_hann" && name != "hamming")
    Reject("its window is {}; there are none, hann, sqrt_hann and hamming", Quoted(name));
  std::vector<double> window(framing.size, 1);
  for (int64_t at = 0; at < framing.size && name != "none"; ++at) {
    const double root =
        std::sin(std::numbers::pi * static_cast<double>(at) / static_cast<double>(framing.size));
    window[at] = name == "sqrt_hann" ? root : root * root;
    if (name == "hamming") window[at] = 0.08 + 0.92 * window[at];
  }
  return window;
}

Value Constant(Emitter& b, const Shape& shape, std::span<const double> values) {
  b.Reserve(shape);
  return b.Floats(shape, std::vector<float>(values.begin(), values.end()));
}

}  // namespace rondo::pipeline
