#include "server/loader/onnx/graph_source.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "server/model/graph/step_graph.h"

namespace rondo::onnx {
namespace {

// Gives that size to each input's last `count` open axes, and 1 to its batch and any others.
std::vector<Shape> ShapesWith(const Signature& signature, int64_t size, int count) {
  std::vector<Shape> shapes;
  shapes.reserve(signature.inputs.size());
  for (const Port& input : signature.inputs) shapes.push_back(input.shape);
  if (const auto& batch = signature.batch_axis) shapes[batch->input][batch->axis] = 1;
  for (Shape& shape : shapes) {
    int left = count;
    for (int64_t& own : shape | std::views::reverse) {
      if (own == kAnySize) own = left-- > 0 ? size : 1;
    }
  }
  return shapes;
}

// The engine nests a few more, and spells a small recurrence out as one.
constexpr int kMostNestedLoops = 6;

int NestedLoops(const graph::Graph& graph) {
  int most = 0;
  for (const graph::Node& node : graph.nodes) {
    if (const auto* loop = node.as<graph::Loop>())
      most = std::max(most, 1 + NestedLoops(*loop->body));
  }
  return most;
}

}  // namespace

std::vector<std::vector<Shape>> ShapesToTry(const Signature& signature) {
  std::vector<std::vector<Shape>> all;
  if (signature.frame > 0) {
    all.emplace_back(1, signature.StepShape(signature.frame).value_or(Shape()));
    return all;
  }
  for (const auto& [size, count] :
       {std::pair(1, 1), {16, 1}, {64, 1}, {512, 1}, {64, 2}, {16'000, 1}, {256, 2}}) {
    std::vector<Shape> shapes = ShapesWith(signature, size, count);
    if (!std::ranges::contains(all, shapes)) all.push_back(std::move(shapes));
  }
  return all;
}

Result<TriedSource> OpenGraphSource(const Model& file, const Signature& signature,
                                    const LoadLimits& limits) {
  RONDO_ASSIGN(const std::shared_ptr<const Importer> importer,
               Importer::Open(file, limits.memory_bytes));
  TriedSource tried{.importer = importer};
  tried.source.import = [importer](std::span<const Shape> inputs) {
    return importer->Import(inputs);
  };
  Error error;
  for (std::vector<Shape>& shapes : ShapesToTry(signature)) {
    const Result<graph::Graph> step = StepGraph(tried.source.import, signature, shapes, 1);
    if (step && NestedLoops(*step) > kMostNestedLoops)
      return Fail(Code::kUnimplemented, "its loops lie more than {} deep", kMostNestedLoops);
    if (step) {
      tried.source.known_shapes = std::move(shapes);
      for (const graph::Port& output : step->outputs) tried.output_shapes.push_back(output.shape);
      tried.work = std::max<int64_t>(graph::Work(*step), 1);
      return tried;
    }
    error = step.error();
    if (error.code != Code::kInvalidArgument) break;
  }
  return std::unexpected(std::move(error));
}

}  // namespace rondo::onnx
