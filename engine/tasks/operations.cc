#include "engine/tasks/operations.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/turn.h"

namespace rondo::engine {
namespace {

// One group of an operand [groups, rows, depth].
struct Factor {
  Factor(const graph::View& view, const DeviceTensor& tensor, int64_t group) {
    const graph::Layout &rows = view.axes[1], &depth = view.axes[2];
    depth_first = !depth.contiguous() || (rows.size() > 1 && rows.At(1) < depth.size());
    const graph::Layout &outer = depth_first ? depth : rows, &inner = depth_first ? rows : depth;
    matrix = {tensor.words.Columns(view.offset + view.axes[0].At(group), 0).data, DType::kF32,
              outer.size(), inner.size(), outer.size() > 1 ? outer.At(1) : inner.size()};
  }

  Matrix Part(int64_t row, int64_t rows, int64_t term, int64_t terms) const {
    return depth_first ? matrix.Rows(term, terms).Columns(row, rows)
                       : matrix.Rows(row, rows).Columns(term, terms);
  }

  Matrix matrix;
  bool depth_first = false;
};

}  // namespace

// The longest of its three sizes is cut into windows.
Resumable RunMatrixProduct(Backend& backend, std::span<const graph::View> views, DeviceTensor left,
                           DeviceTensor right, DeviceTensor to) {
  constexpr int64_t kLeastWindow = 64;
  const std::array sizes = {views[0].axes[1].size(), views[1].axes[1].size(),
                            views[0].axes[2].size()};
  const size_t cut = std::ranges::max_element(sizes) - sizes.begin();
  const int64_t window = std::max(
      backend.traits().window_work / (sizes[0] * sizes[1] * sizes[2] / sizes[cut]), kLeastWindow);
  for (int64_t group = 0; group < views[0].axes[0].size() && backend.ok(); ++group) {
    const Factor a(views[0], left, group), b(views[1], right, group);
    const Matrix out = to.AsMatrix(sizes[1]).Rows(group * sizes[0], sizes[0]);
    std::array<int64_t, 3> first{}, count = sizes;
    for (; first[cut] < sizes[cut]; first[cut] += window) {
      if (first[cut] > 0 || Turn::IsOver()) co_yield {};
      count[cut] = std::min(window, sizes[cut] - first[cut]);
      backend.Multiply(a.Part(first[0], count[0], first[2], count[2]),
                       b.Part(first[1], count[1], first[2], count[2]),
                       out.Rows(first[0], count[0]).Columns(first[1], count[1]),
                       {a.depth_first, !b.depth_first, /*add=*/first[2] > 0});
    }
  }
}

Resumable RunScatter(Backend& backend, DeviceTensor values, DeviceTensor indices, DeviceTensor to) {
  const int64_t count = indices.words.columns / 2, width = values.words.columns / count;
  Tensor known = Tensor::Zeros(DType::kI64, {count});
  co_yield std::ranges::elements_of(Download(backend, indices, graph::Type::kInteger, known));
  const std::vector<int64_t> rows = known.view().ToIntegers();
  backend.Zero(to.words);
  backend.AddRows(values.AsMatrix(width), std::vector<int32_t>(rows.begin(), rows.end()),
                  to.AsMatrix(width));
}

}  // namespace rondo::engine
