// Cuts a result into a share for each worker, and a share into blocks that fit its caches.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/workers.h"

namespace rondo::cpu {

// A rectangle of a matrix.
struct Block {
  int64_t row = 0, rows = 0;
  int64_t column = 0, columns = 0;

  // Of an f32 matrix, and `shift` columns further right. Of no matrix, nothing.
  Matrix Of(const Matrix& matrix, int64_t shift = 0) const {
    if (matrix.data == nullptr) return {};
    return {matrix.row(row) + column + shift, DType::kF32, rows, columns, matrix.stride};
  }
  // The same rows, whole.
  Matrix RowsOf(const Matrix& matrix) const {
    return {matrix.row(row), DType::kF32, rows, matrix.columns, matrix.stride};
  }
};

// The workers that one operation keeps busy. It lives on the stack of the thread that runs the
// operation, and flushes that thread's denormals meanwhile. No result depends on which worker takes
// which share.
class Team {
 public:
  static constexpr int64_t kBlockRows = 96;

  // What a product costs, in multiply-adds. Below three rows it waits for its weights.
  static int64_t Cost(int64_t rows, int64_t weights) {
    return std::max<int64_t>(rows, 3) * weights;
  }

  // Takes as many workers as repay waking them, for an operation of that cost.
  Team(Workers& workers, const InstructionSet& kernels, int64_t cost);

  // A team of one, for any thread.
  Team Alone() const { return {workers_, kernels_, 0}; }

  int size() const { return size_; }
  const InstructionSet& kernels() const { return kernels_; }
  int64_t block_columns() const { return 4 * kernels_.panel_width; }

  // Calls `body(worker)` side by side.
  template <typename Body>
  void ForWorkers(const Body& body) const {
    workers_.Run(size_, body);
  }

  // Calls `body(worker, share)` side by side, on shares that cover `result` and begin at panels.
  // Each element costs `depth` multiply-adds.
  template <typename Body>
  void ForShares(Extent result, int64_t depth, const Body& body) const {
    if (size_ == 1) return body(0, Block{0, result.rows, 0, result.columns});
    const Extent parts = Cut(result, depth);
    workers_.Run(static_cast<int>(parts.size()),
                 [&](int worker) { body(worker, Share(result, parts, worker)); });
  }

  // The same on blocks of at most kBlockRows by block_columns(). A step that goes through them
  // `backwards` starts on the weights that the step before it left in the cache.
  template <typename Body>
  void ForBlocks(Extent result, int64_t depth, bool backwards, const Body& body) const {
    ForShares(result, depth, [&](int worker, const Block& share) {
      const int64_t width = block_columns();
      const int64_t count = share.columns <= width ? 1 : DivideUp(share.columns, width);
      for (int64_t row = 0; row < share.rows; row += kBlockRows) {
        for (int64_t turn = 0; turn < count; ++turn) {
          const int64_t column = (backwards ? count - 1 - turn : turn) * width;
          body(worker, Block{share.row + row, std::min(kBlockRows, share.rows - row),
                             share.column + column, std::min(width, share.columns - column)});
        }
      }
    });
  }

  // Shares a product that begins at the first column.
  void Multiply(const Product& product) const;

 private:
  // Into how many parts the rows and the columns go.
  Extent Cut(Extent result, int64_t depth) const;
  Block Share(Extent result, Extent parts, int worker) const;

  Workers& workers_;
  const InstructionSet& kernels_;
  int size_;
  FlushDenormals flush_;
};

}  // namespace rondo::cpu
