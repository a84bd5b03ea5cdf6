#include "kernels/cpu/weights.h"

#include <algorithm>
#include <vector>

namespace rondo::cpu {
namespace {

// Between two pauses: about a millisecond's worth.
constexpr int64_t kWindowValues = 1 << 19;

Resumable PackInWindows(Matrix from, bool transpose, Panels to) {
  if (to.size() == 0) co_return;
  const int64_t window = DivideUp(kWindowValues, to.depth * to.width) * to.width;
  for (int64_t first = 0; first < to.columns; first += window) {
    if (first > 0) co_yield {};
    Panels some = to;
    some.words += first / to.width * to.stride;
    some.columns = std::min(window, to.columns - first);
    PackWeights(transpose ? from.Rows(first, some.columns) : from.Columns(first, some.columns),
                transpose, some);
  }
}

}  // namespace

Resumable PackedLayer::Pack(rondo::Backend& backend, int64_t panel_width,
                            const LayerWeights& weights) {
  struct Part {
    Matrix from;
    bool transpose;
    Panels* to;
    int64_t offset;
  };
  const int64_t size = spec.hidden_size;
  const DType type = spec.precision == DType::kF16 ? DType::kF32 : spec.precision;
  std::vector<Part> parts;
  int64_t words = OddLines(CountSlots(spec.cell) * size);  // The biases come first.
  const auto plan = [&](Panels& to, Pass pass, Weight weight, int64_t first, int64_t rows) {
    if (pass == Pass::kBackward && quantized()) return;
    const int64_t columns = spec.extent(weight).columns;
    const Matrix from{const_cast<float*>(weights[weight].data()) + first * columns, DType::kF32,
                      rows, columns};
    const bool forward = pass == Pass::kForward;
    to = {nullptr, type, forward ? columns : rows, forward ? rows : columns, panel_width};
    parts.emplace_back(from, forward, &to, words);
    words += to.size();
  };
  for (int gate = 0; gate < Gates(spec.cell); ++gate) {
    plan(input[gate], Pass::kForward, kWeightIh, gate * size, size);
  }
  for (int gate = 0; gate < Gates(spec.cell); ++gate) {
    plan(recurrent[gate], Pass::kForward, kWeightHh, gate * size, size);
  }
  plan(projection, Pass::kForward, kWeightHr, 0, spec.projection_size);
  plan(input_back, Pass::kBackward, kWeightIh, 0, spec.gates_size());
  plan(plain_back, Pass::kBackward, kWeightHh, 0, plain_gates());
  plan(candidate_back, Pass::kBackward, kWeightHh, plain_gates(),
       spec.gates_size() - plain_gates());
  plan(projection_back, Pass::kBackward, kWeightHr, 0, spec.projection_size);

  memory = backend.Allocate(DType::kF32, {1, words});
  if (!backend.ok()) co_return;
  for (const auto& [from, transpose, to, offset] : parts) {
    to->words = memory.row() + offset;
    co_yield std::ranges::elements_of(PackInWindows(from, transpose, *to));
    if (words > kWindowValues) co_yield {};
  }
  biases = memory.Columns(0, CountSlots(spec.cell) * size).Repeated(1);
  std::fill_n(biases.row(), biases.columns, 0);
  for (int64_t unit = 0; spec.bias && unit < spec.gates_size(); ++unit) {
    const bool apart = spec.cell == Cell::kGru && unit >= plain_gates();
    biases.row()[unit] += weights[kBiasIh][unit];
    biases.row()[unit + (apart ? size : 0)] += weights[kBiasHh][unit];
  }
}

Matrix PackedLayer::Tape(void* tape, int64_t tokens) const {
  const int64_t columns = CountSlots(spec.cell) * spec.hidden_size +
                          (projected() ? spec.hidden_size + spec.projection_size : 0);
  return {tape, DType::kF32, tokens, columns, OddLines(columns)};
}

}  // namespace rondo::cpu
