// A layer's weights as the GPU's kernels take them.
//
// Hidden units are padded with zeros to whole groups, and each has its slots side by side: row
// unit * slots + slot of a "slotted" matrix. A GRU's n has one slot for each of its products.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cuda/geometry.h"
#include "kernels/spec.h"

namespace rondo::cuda {

int PaddedSize(const LayerSpec& spec);

// For each row of that weight or its bias, the slotted row.
std::vector<int32_t> SlottedRows(const LayerSpec& spec, Weight weight);

// [slotted row][input].
std::vector<float> InputWeights(const LayerSpec& spec, const LayerWeights& weights);

// Both biases, summed: [slotted row].
std::vector<float> Bias(const LayerSpec& spec, const LayerWeights& weights);

// These three only move values, which are floats, or i32 that say where each float would come from.

// [problem.rows()][problem.depth()]: slotted rows by units, or backward units by the operand's
// values.
template <typename T>
std::vector<T> RecurrentWeights(const LayerSpec& spec, const std::vector<T>& weights,
                                const Problem& problem);

// That matrix as cuBLAS and the tiled kernel take it: only its problem.filled_rows(), with
// columns by FilledIndex.
template <typename T>
std::vector<T> FilledRows(const std::vector<T>& matrix, const Problem& problem);

// The same matrix as the other kernels take it. For the tensor cores that is
// [row / 16][depth / 16][lane][8], padded with zeros. In f32 it is as it was, and empty where
// FilledRows serves too.
template <typename T>
std::vector<T> Fragments(const std::vector<T>& matrix, const Problem& problem);

}  // namespace rondo::cuda
