#include "kernels/cuda/weights.h"

#include <algorithm>
#include <ranges>

namespace rondo::cuda {

using std::views::enumerate;

int PaddedSize(const LayerSpec& spec) {
  return static_cast<int>((spec.hidden_size + kUnitGroup - 1) / kUnitGroup * kUnitGroup);
}

std::vector<int32_t> SlottedRows(const LayerSpec& spec, Weight weight) {
  const bool recurrent = weight == kWeightHh || weight == kBiasHh;
  std::vector<int32_t> rows(spec.gates_size());
  for (auto [row, slotted] : enumerate(rows)) {
    const int64_t gate = row / spec.hidden_size;
    const int64_t slot = IsGru(spec.cell) && recurrent && gate == 2 ? 3 : gate;
    slotted = static_cast<int32_t>(row % spec.hidden_size * SlotsOf(spec.cell) + slot);
  }
  return rows;
}

std::vector<float> InputWeights(const LayerSpec& spec, const LayerWeights& weights) {
  const int64_t width = spec.input_size;
  std::vector<float> slotted(width * PaddedSize(spec) * SlotsOf(spec.cell));
  for (const auto [row, to] : enumerate(SlottedRows(spec, kWeightIh))) {
    std::copy_n(&weights[kWeightIh][row * width], width, &slotted[to * width]);
  }
  return slotted;
}

std::vector<float> Bias(const LayerSpec& spec, const LayerWeights& weights) {
  std::vector<float> slotted(int64_t{PaddedSize(spec)} * SlotsOf(spec.cell));
  for (const Weight bias : {kBiasIh, kBiasHh}) {
    for (const auto [value, to] : std::views::zip(weights[bias], SlottedRows(spec, bias)))
      slotted[to] += value;
  }
  return slotted;
}

template <typename T>
std::vector<T> RecurrentWeights(const LayerSpec& spec, const std::vector<T>& weights,
                                const Problem& problem) {
  const int64_t size = spec.hidden_size;
  const int64_t depth = problem.depth();
  std::vector<T> matrix(problem.rows() * depth);
  for (const auto [row, slotted] : enumerate(SlottedRows(spec, kWeightHh))) {
    const int sent = OperandIndex(static_cast<int>(row % size), problem.sends_per_unit(),
                                  static_cast<int>(row / size));
    for (int64_t unit = 0; unit < size; ++unit) {
      matrix[problem.pass == Pass::kForward ? slotted * depth + unit : unit * depth + sent] =
          weights[row * size + unit];
    }
  }
  return matrix;
}

template <typename T>
std::vector<T> FilledRows(const std::vector<T>& matrix, const Problem& problem) {
  const bool narrow = problem.precision != DType::kF32;
  if (const int sends = problem.sends_per_unit(); sends > 1 && narrow) {
    std::vector<T> ordered(matrix.size());
    for (size_t row = 0; row < matrix.size(); row += problem.depth()) {
      for (int at = 0; at < problem.depth(); ++at) {
        const int unit = at / sends, nth = at % sends;
        ordered[row + FilledIndex(narrow, unit, sends, nth)] =
            matrix[row + OperandIndex(unit, sends, nth)];
      }
    }
    return ordered;
  }
  if (!problem.has_gaps()) return matrix;
  std::vector<T> filled;
  for (const auto [index, row] : enumerate(matrix | std::views::chunk(problem.depth()))) {
    if (index % SlotsOf(problem.cell) != 2) filled.insert(filled.end(), row.begin(), row.end());
  }
  return filled;
}

template <typename T>
std::vector<T> Fragments(const std::vector<T>& matrix, const Problem& problem) {
  if (problem.precision == DType::kF32) return problem.has_gaps() ? matrix : std::vector<T>();
  const int64_t across = (problem.depth() + 15) / 16;
  std::vector<T> fragments((problem.rows() + 15) / 16 * across * 256);
  for (auto [i, value] : enumerate(fragments)) {
    const int64_t element = i % 8, lane = i / 8 % kWarp, fragment = i / 256;
    // The instruction gives a lane the sums of rows r and r + 8. These stand for neighbours.
    const int64_t row = fragment / across * 16 + lane / 4 * 2 + element / 2 % 2;
    const int64_t k = fragment % across * 16 + element / 4 * 8 + lane % 4 * 2 + element % 2;
    if (row < problem.rows() && k < problem.depth()) value = matrix[row * problem.depth() + k];
  }
  return fragments;
}

template std::vector<float> RecurrentWeights(const LayerSpec&, const std::vector<float>&,
                                             const Problem&);
template std::vector<int32_t> RecurrentWeights(const LayerSpec&, const std::vector<int32_t>&,
                                               const Problem&);
template std::vector<float> FilledRows(const std::vector<float>&, const Problem&);
template std::vector<int32_t> FilledRows(const std::vector<int32_t>&, const Problem&);
template std::vector<float> Fragments(const std::vector<float>&, const Problem&);
template std::vector<int32_t> Fragments(const std::vector<int32_t>&, const Problem&);

}  // namespace rondo::cuda
