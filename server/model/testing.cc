#include "server/model/testing.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "kernels/accuracy.h"

namespace rondo::testing {
namespace {

using reference::Inputs;
using reference::Outputs;

// [outer, rows, width], or with `rows_first` [rows, outer, width].
template <typename Row>
Tensor Pad(const std::vector<Row>& rows, reference::Steps Row::* field, int64_t outer,
           int64_t width, bool rows_first, float padding, DType type = DType::kF32) {
  const int64_t batch = std::ssize(rows);
  std::vector<float> values(outer * batch * width, padding);
  for (int64_t row = 0; row < batch; ++row) {
    for (const auto& [nth, own] : std::views::enumerate(rows[row].*field)) {
      std::ranges::copy(
          own, values.begin() + (rows_first ? row * outer + nth : nth * batch + row) * width);
    }
  }
  return Tensor::FromFloats(rows_first ? Shape{batch, outer, width} : Shape{outer, batch, width},
                            values, type);
}

}  // namespace

BareStack RandomStack(const StackSpec& spec) {
  BareStack stack{.spec = spec, .weights = RandomWeights(spec)};
  for (int64_t index = 0; index < spec.count(); ++index) {
    PerWeight<std::string>& names = stack.weight_names.emplace_back();
    for (const Weight weight : kWeights) names[weight] = GradientName(index, weight);
  }
  return stack;
}

Model ModelOf(BareStack stack) {
  Model model = Model::Of(std::move(stack), "");
  model.name = "random";
  return model;
}

PaddedBatch::PaddedBatch(const Model& model, const std::vector<int64_t>& lengths, int64_t steps,
                         bool batch_first, DType type)
    : model_(model), batch_first_(batch_first) {
  const StackSpec& spec = model.stack().spec;
  const Problem problem = Problem::Random(spec, lengths);
  const std::vector<Outputs> solved = problem.Solve(Pass::kBackward);
  const auto add = [&](std::string in, auto in_field, std::string out, auto out_field, bool state,
                       int64_t in_width, int64_t out_width) {
    const int64_t outer = state ? spec.count() : steps;
    if (in_width == 0) return;
    inputs_[std::move(in)] =
        Pad(problem.sequences, in_field, outer, in_width, batch_first && !state, NAN, type);
    expected_[std::move(out)] =
        Pad(solved, out_field, outer, out_width, batch_first && !state, 0).view().ToFloats();
  };
  add("x", &Inputs::x, "y", &Outputs::y, false, spec.input_size, spec.output_size());
  add("dy", &Inputs::dy, "dx", &Outputs::dx, false, spec.output_size(), spec.input_size);
  add("h0", &Inputs::h0, "hn", &Outputs::hn, true, spec.h_size(), spec.h_size());
  add("c0", &Inputs::c0, "cn", &Outputs::cn, true, spec.c_size(), spec.c_size());
  add("dhn", &Inputs::dhn, "dh0", &Outputs::dh0, true, spec.h_size(), spec.h_size());
  add("dcn", &Inputs::dcn, "dc0", &Outputs::dc0, true, spec.c_size(), spec.c_size());
  inputs_["lengths"] = Tensor::FromIntegers({std::ssize(lengths)}, lengths);
  for (const auto& [name, values] : problem.Assemble(Pass::kBackward, solved)) {
    expected_[rondo::GradientName(name)] = values;
  }
}

Request PaddedBatch::MakeRequest(Pass pass, std::vector<std::string_view> gradients) const {
  const auto find = [&](const char* name) {
    return inputs_.contains(name) ? std::optional(inputs_.at(name).view()) : std::nullopt;
  };
  return Request{pass,
                 inputs_.at("x").view(),
                 find("lengths"),
                 find("h0"),
                 find("c0"),
                 find("dy"),
                 find("dhn"),
                 find("dcn"),
                 batch_first_,
                 std::move(gradients)};
}

Call PaddedBatch::MakeCall(Pass pass, std::vector<std::string_view> gradients) const {
  return Call::Check(model_, MakeRequest(pass, std::move(gradients)), {}).value();
}

std::string PaddedBatch::Misses(const NamedTensors& reply) const {
  const Bounds bounds = BoundsOf(model_.stack().spec.precision);
  std::string misses = reply.empty() ? "no tensors" : "";
  for (const auto& [name, tensor] : reply) {
    const std::vector<float> got = tensor.view().ToFloats();
    const std::vector<float>& want = expected_.at(name);
    const double error = RelativeError(got, want);
    const bool output = name == "y" || name == "hn" || name == "cn";
    // A ReLU's zeros are no padding, and may fall either way.
    const auto keeps_zeros = [&](float a, float b) {
      return b != 0 || a == 0 || model_.stack().spec.cell == Cell::kRnnRelu;
    };
    if (error > (output ? bounds.outputs : bounds.gradients) ||
        !std::ranges::equal(got, want, keeps_zeros)) {
      misses += Format("{} {:.1e}; ", name, error);
    }
  }
  return misses;
}

}  // namespace rondo::testing
