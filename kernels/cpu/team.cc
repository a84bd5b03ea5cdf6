#include "kernels/cpu/team.h"

namespace rondo::cpu {
namespace {

// The multiply-adds that repay waking a worker, and handing a share to one that is awake.
constexpr int64_t kCostOfWaking = 1 << 19;
constexpr int64_t kCostOfSharing = 1 << 16;

// With this many rows for each worker, it does not matter that each reads all the weights, and a
// sequence's state stays in one cache.
constexpr int64_t kManyRows = 64;

}  // namespace

Team::Team(Workers& workers, const InstructionSet& kernels, int64_t cost)
    : workers_(workers),
      kernels_(kernels),
      size_(static_cast<int>(std::clamp<int64_t>(cost / kCostOfWaking, 1, workers.count()))) {}

Extent Team::Cut(Extent result, int64_t depth) const {
  const int64_t shares =
      std::clamp<int64_t>(Cost(result.rows, result.columns * depth) / kCostOfSharing, 1, size_);
  int64_t down = std::clamp<int64_t>(result.rows / kManyRows, 1, shares);
  while (shares % down != 0) --down;
  const int64_t across = std::min(shares / down, DivideUp(result.columns, kernels_.panel_width));
  return {std::min(shares / across, result.rows), across};
}

Block Team::Share(Extent result, Extent parts, int worker) const {
  const int64_t panels = DivideUp(result.columns, kernels_.panel_width);
  const auto row = [&](int64_t part) { return result.rows * part / parts.rows; };
  const auto column = [&](int64_t part) {
    return std::min(panels * part / parts.columns * kernels_.panel_width, result.columns);
  };
  const int64_t down = worker / parts.columns;
  const int64_t across = worker % parts.columns;
  return {row(down), row(down + 1) - row(down), column(across),
          column(across + 1) - column(across)};
}

void Team::Multiply(const Product& product) const {
  const auto& [a, b, first_column, addend, to, transpose_a, next] = product;
  ForShares({to.rows, to.columns}, b.depth, [&](int /*worker*/, Block block) {
    for (const int64_t end = block.row + block.rows; block.row < end; block.row += kBlockRows) {
      block.rows = std::min(kBlockRows, end - block.row);
      kernels_.multiply({transpose_a ? a.Columns(block.row, block.rows) : block.RowsOf(a), b,
                         block.column, block.Of(addend), block.Of(to), transpose_a});
    }
  });
}

}  // namespace rondo::cpu
