// One launch of the tiled kernel, with the scratch memory that it needs.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/cuda/context.h"
#include "kernels/cuda/tiled.h"
#include "kernels/packing.h"

namespace rondo::cuda {

// What one direction multiplies.
struct Factors {
  Matrix x;
  Matrix input, recurrent, fragments;  // As InputWeights, FilledRows and Fragments return them.
  // For int8: of each slotted row.
  const float* input_peaks = nullptr;
  const float* recurrent_peaks = nullptr;
};

// The context and the window outlive it.
class TiledLaunch {
 public:
  TiledLaunch(Context& context, const Tiling& tiling, const Recurrence& sizes,
              const Window& window);

  // The rows of Direction::dbias that it adds to.
  int64_t bias_rows() const;

  void Add(Direction memory, const Factors& factors);
  void ListAddresses(std::vector<const void*>& addresses) const;
  // Allocates nothing. `offsets` are as in PersistentArguments.
  void Run(const int32_t* offsets);

 private:
  // A direction's matrices that are set up before the kernel runs.
  struct Prepared {
    Factors factors;
    Matrix h, operands, counters;
    Matrix x_bytes, x_peaks, h_peaks;  // For int8.
  };
  // A caller's matrix, and the one that the kernel takes in its place.
  using StandIn = std::pair<Matrix, Matrix>;
  enum class Use : uint8_t { kRead, kWritten, kBoth };

  Matrix Allocate(DType type, Extent extent);
  // The matrix itself, or a stand-in where its rows are not whole groups at multiples of 16 bytes.
  Matrix Padded(const Matrix& matrix, Use use);
  void Prepare(const Prepared& from, TiledDirection& to);
  CUtensorMap DescribeRows(const Matrix& rows);
  CUtensorMap DescribeWeights(const Matrix& weights);

  Context& context_;
  const Window& window_;
  int hidden_;
  TiledArguments arguments_;
  std::vector<Prepared> directions_;
  std::vector<Buffer> scratch_;
  std::vector<StandIn> read_, written_;
};

}  // namespace rondo::cuda
