#include "bench/shapes.h"

#include <ranges>
#include <tuple>

namespace rondo::bench {

void Grid::AddTo(std::vector<Shape>& shapes) const {
  for (const auto [cell, size, count, pass, type, batch] :
       std::views::cartesian_product(cells, hidden_sizes, steps, passes, types, batches)) {
    if (type == DType::kI8 && pass == Pass::kBackward) continue;
    shapes.push_back(
        {{{cell, type, size, size}, layers, directions}, batch, count, ragged, pass, threads});
  }
}

double MultiplyAdds(const Shape& shape, int64_t tokens) {
  int64_t weights = 0;
  for (int64_t index = 0; index < shape.spec.count(); ++index) {
    const LayerSpec layer = shape.spec.at(index);
    weights += layer.gates_size() * (layer.input_size + layer.hidden_size);
  }
  return static_cast<double>(weights * tokens) * (shape.pass == Pass::kForward ? 1 : 3);
}

std::vector<std::span<const Shape>> GroupByProblem(std::span<const Shape> shapes) {
  const auto key = [](const Shape& shape) {
    const StackSpec& spec = shape.spec;
    return std::tuple(spec.cell, spec.input_size, spec.hidden_size, spec.layers, spec.directions,
                      shape.steps, shape.ragged);
  };
  return shapes | std::views::chunk_by([&](auto& a, auto& b) { return key(a) == key(b); }) |
         std::ranges::to<std::vector<std::span<const Shape>>>();
}

testing::Problem RandomProblem(const Shape& shape, int64_t sequences) {
  std::vector<int64_t> lengths(sequences, shape.steps);
  for (int64_t i = 0; shape.ragged && i < sequences; ++i) lengths[i] -= shape.steps * i / sequences;
  return testing::Problem::Random(shape.spec, lengths);
}

void Fit(testing::Problem& problem, const Shape& shape) {
  problem.spec = shape.spec;
  problem.rows.resize(shape.batch);
  for (auto [row, sequence] : std::views::enumerate(problem.rows)) {
    sequence = row % std::ssize(problem.sequences);
  }
}

}  // namespace rondo::bench
