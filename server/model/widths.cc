#include "server/model/widths.h"

#include <algorithm>

#include "base/text.h"
#include "server/model/rearrange.h"

namespace rondo {
namespace {

Status CheckFrame(const Model& model, Shape step) {
  const Signature& signature = model.signature;
  if (signature.batch_axis) step[signature.batch_axis->axis] = 1;
  if (Elements(step) == signature.frame) return {};
  return Invalid(
      "input {} has {} values in a step; model {} takes a frame of {}, so send that many, or feed "
      "a sequence, which takes any number",
      Quoted(signature.inputs[0].name), Elements(step), Quoted(model.name), signature.frame);
}

// An input that a sequence holds is not among the given ones, and may have any value.
bool HasValues(const NamedViews& given, const std::map<std::string, double>& needed) {
  return std::ranges::all_of(needed, [&](const auto& input) {
    const auto found = given.find(input.first);
    if (found == given.end()) return true;
    return std::ranges::all_of(Converted(found->second, DType::kF32).view().ToFloats(),
                               [&](float value) { return value == input.second; });
  });
}

Status CheckTrained(const Model& model, const TrainedWidths& trained, int64_t width,
                    const NamedViews& given) {
  const int64_t overlap = model.signature.overlap();
  const auto fits = [&](const TrainedWidths::Width& own) {
    return own.values == width + overlap && HasValues(given, own.inputs);
  };
  if (std::ranges::any_of(trained.widths, fits)) return {};
  return Invalid("input {} has {} values in a step, and an overlap of {}; model {} is {}",
                 Quoted(model.signature.inputs[0].name), width, overlap, Quoted(model.name),
                 trained.explanation);
}

}  // namespace

Status CheckWidth(const Model& model, const Call& call, const NamedViews& given) {
  const Shape& step = call.step_shapes[0];
  if (model.signature.frame > 0) RONDO_TRY(CheckFrame(model, step));
  const std::optional<TrainedWidths>& trained = model.signature.trained;
  return trained && !step.empty() ? CheckTrained(model, *trained, step.back(), given) : Status();
}

}  // namespace rondo
