#include "server/loader/onnx/causal/time_axes.h"

#include <algorithm>
#include <string>

namespace rondo::onnx::causal {
namespace {

// Each costs a pass over the file.
constexpr size_t kMostChoices = 8;

const std::string& NameOf(const Value& input, int64_t axis) {
  return input.type().tensor_type().shape().dim(static_cast<int>(axis)).dim_param();
}

std::optional<int64_t> FindNamed(const Value& input, const std::string& name) {
  for (const int64_t axis : OpenAxes(input)) {
    if (!name.empty() && NameOf(input, axis) == name) return axis;
  }
  return std::nullopt;
}

// The axis of `input` that is the same as the open one of `other` in that turn.
std::optional<int64_t> Matching(const Value& input, const Value& other, size_t turn) {
  const std::vector own = OpenAxes(input), others = OpenAxes(other);
  if (&input == &other) return own[turn];
  if (const auto named = FindNamed(input, NameOf(other, others[turn]))) return named;
  if (own.size() != others.size() || FindNamed(other, NameOf(input, own[turn])))
    return std::nullopt;
  return own[turn];
}

}  // namespace

std::vector<int64_t> OpenAxes(const Value& input) {
  std::vector<int64_t> axes;
  const Value::Shape& shape = input.type().tensor_type().shape();
  for (int axis = 0; axis < shape.dim_size(); ++axis) {
    if (shape.dim(axis).dim_value() <= 0) axes.push_back(axis);
  }
  return axes;
}

std::vector<TimeAxes> PossibleTimeAxes(const Graph& graph) {
  std::vector<TimeAxes> all;
  size_t most = 0;
  for (const Value& input : graph.input()) most = std::max(most, OpenAxes(input).size());
  for (const Value& input : graph.input()) {
    // An input with steps has every open size that one without has, and more.
    if (OpenAxes(input).size() < most) continue;
    for (size_t turn = 0; turn < most && all.size() < kMostChoices; ++turn) {
      TimeAxes axes;
      for (const Value& other : graph.input()) axes.push_back(Matching(other, input, turn));
      if (!std::ranges::contains(all, axes)) all.push_back(std::move(axes));
    }
  }
  return all;
}

}  // namespace rondo::onnx::causal
