#include "server/model/graph/step_graph.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>
#include <vector>

#include "base/text.h"
#include "graph/builder.h"

namespace rondo {
namespace {

using graph::Value;
using Kind = StatePort::Kind;

// A device cannot set a step aside as it can a sequence, and this takes a CPU about a minute.
constexpr int64_t kMaxWork = int64_t{1} << 40;

std::vector<Shape> FileShapes(const Signature& signature, std::span<const Shape> shapes,
                              std::span<const Port> stored) {
  std::vector<Shape> all(shapes.begin(), shapes.end());
  for (const auto& [state, port] : std::views::zip(signature.states, stored)) {
    if (state.kind == Kind::kOverlap) {
      all[0].back() += signature.overlap();
    } else {
      all.push_back(port.shape);
    }
  }
  return all;
}

int64_t CountCarried(const Signature& signature) {
  return std::ranges::count(signature.states, Kind::kCarried, &StatePort::kind);
}

Status CheckNextStates(const graph::Graph& file, const Signature& signature,
                       std::span<const Port> stored) {
  const auto next = file.outputs | std::views::drop(signature.outputs.size()) |
                    std::views::take(CountCarried(signature));
  for (const auto& [state, output] : std::views::zip(stored, next)) {
    RONDO_TRY(CheckNextState(state, output.shape));
    if (graph::TypeOf(state.type) == graph::TypeOf(output.type)) continue;
    return Invalid("the graph gives {} for the next state of {}, which is of another kind",
                   Name(output.type), Quoted(state.name));
  }
  return {};
}

// `overlap_shape` is that of the values which go before the only input, if there are any.
graph::Graph Compose(const graph::Graph& file, const Signature& signature,
                     std::span<const Shape> shapes, std::span<const Port> stored,
                     const Shape& overlap_shape) {
  graph::Builder builder;
  std::vector<Value> inputs;
  for (const auto& [port, shape] : std::views::zip(signature.inputs, shapes))
    inputs.push_back(builder.AddInput({port.name, port.type, shape}));
  for (const auto& [state, port] : std::views::zip(signature.states, stored))
    inputs.push_back(builder.AddInput({state.name, state.type, port.shape}));
  // A held input is its own next value.
  std::vector<Value> next(inputs.begin() + std::ssize(shapes), inputs.end());
  if (const int64_t overlap = signature.overlap(); overlap > 0) {
    const int64_t axis = inputs[0].rank() - 1;
    inputs[0] =
        builder.Concat(std::array{builder.Reshape(inputs.back(), overlap_shape), inputs[0]}, axis);
    inputs.pop_back();
    next.back() = builder.Slice(inputs[0], axis, shapes[0].back(), overlap);
  }
  for (const graph::Port& port : file.inputs | std::views::drop(inputs.size()))
    inputs.push_back(builder.AddInput(port));
  const std::vector<Value> outputs = builder.Call(file, inputs);
  const size_t shown = signature.outputs.size();
  for (size_t index = 0; index < shown; ++index)
    builder.AddOutput(signature.outputs[index].name, file.outputs[index].type, outputs[index]);
  std::copy_n(outputs.begin() + std::ssize(signature.outputs), CountCarried(signature),
              next.begin());
  for (const auto& [state, value] : std::views::zip(signature.states, next))
    builder.AddOutput(state.name, state.type, value);
  for (size_t index = shown + CountCarried(signature); index < outputs.size(); ++index)
    builder.AddOutput(file.outputs[index].name, file.outputs[index].type, outputs[index]);
  graph::Graph step = std::move(builder).Finish();
  for (size_t index = 0; index < next.size(); ++index) {
    step.states.push_back(
        {static_cast<int32_t>(shapes.size() + index), static_cast<int32_t>(shown + index)});
  }
  return step;
}

}  // namespace

Result<graph::Graph> StepGraph(const decltype(GraphSource::import)& import,
                               const Signature& signature, std::span<const Shape> shapes,
                               int64_t batch) {
  const std::vector<Port> stored = signature.StoredStates(batch);
  Shape overlap_shape;
  if (signature.overlap() > 0) {
    RONDO_ASSIGN(overlap_shape, OverlapShape(signature, shapes[0], batch));
  }
  RONDO_ASSIGN(graph::Graph file, import(FileShapes(signature, shapes, stored)));
  if (const int64_t work = graph::Work(file); work > kMaxWork) {
    return Fail(Code::kResourceExhausted,
                "one call would take {} operations; the limit is {}, so send smaller inputs", work,
                kMaxWork);
  }
  if (stored.empty()) return file;
  RONDO_TRY(CheckNextStates(file, signature, stored));
  return graph::Catching([&] { return Compose(file, signature, shapes, stored, overlap_shape); });
}

}  // namespace rondo
