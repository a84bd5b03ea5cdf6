// A warp takes a row, and reads it twice: for its peak, and then for its bytes.
#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/tiled.h"

namespace rondo::cuda {
namespace {

template <typename From>
__global__ void Quantize(Matrix from, float least, Matrix to, float* peaks) {
  const int64_t row = rows::WarpRow();
  if (row >= from.rows) return;
  const auto for_groups = [&](const auto& visit) {
#pragma unroll 4
    for (int first = threadIdx.x * kUnitGroup; first < from.columns; first += kWarp * kUnitGroup) {
      Group<From> values;
      values.Load(from.row<From>(row), first);
      visit(first, values);
    }
  };
  int bits = __float_as_int(least);
  for_groups([&](int /*first*/, const Group<From>& values) { bits = max(bits, PeakBits(values)); });
  const float peak = rows::AcrossWarp(__int_as_float(bits), [](float a, float b) {
    return __int_as_float(max(__float_as_int(a), __float_as_int(b)));
  });
  if (threadIdx.x == 0) peaks[row] = isfinite(peak) ? peak : NAN;
  const float factor = kTopLevel / peak;
  for_groups([&](int first, const Group<From>& values) {
    Quantized(values, factor).Store(to.row<int8_t>(row), first);
  });
}

}  // namespace

cudaError_t LaunchQuantize(const Matrix& from, float least, const Matrix& to, float* peaks,
                           cudaStream_t stream) {
  return rows::LaunchOnRows(from.type == DType::kF32 ? Quantize<float> : Quantize<__nv_bfloat16>,
                            from.rows, stream, from, least, to, peaks);
}

}  // namespace rondo::cuda
