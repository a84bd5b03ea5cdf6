// A warp takes a row in all of these kernels but Split and SumRows. Sums are taken in a fixed
// order.
#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/rows.cuh"

namespace rondo::cuda {
namespace {

using namespace rows;

template <typename From, typename To>
__global__ void Copy(Matrix from, Matrix to, CopyOptions options) {
  const int64_t row = WarpRow();
  if (row >= options.rows(from, to)) return;
  const auto index = [&](const Matrix& rows) { return rows.data ? *rows.row<int32_t>(row) : row; };
  const From* __restrict__ source = from.row<From>(index(options.from_rows));
  To* __restrict__ target = to.row<To>(index(options.to_rows));
  constexpr int kGroup = Group<From>::kSize;
  const size_t bits = reinterpret_cast<size_t>(source) | reinterpret_cast<size_t>(target);
  const int64_t wide = options.add || bits % sizeof(uint4) != 0 ? 0 : to.columns / kGroup * kGroup;
#pragma unroll 2
  for (int64_t j = threadIdx.x * kGroup; j < wide; j += kWarp * kGroup) {
    Group<From> values;
    values.Load(source, j);
    values.template As<To>().Store(target, j);
  }
#pragma unroll 4
  for (int64_t j = wide + threadIdx.x; j < to.columns; j += kWarp) {
    const float value = source[j];
    target[j] = To(options.add ? value + float(target[j]) : value);
  }
}

// A thread takes two neighbours. The smallest products come first, while the sum is still small.
__global__ void Split(Matrix from, Side side, Matrix terms) {
  const int64_t item = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 2;
  if (item >= from.size()) return;
  const uint32_t row = uint32_t(item) / uint32_t(from.columns);
  const uint32_t column = uint32_t(item) % uint32_t(from.columns);
  // What is not finite enters only the last product, where no zero or opposite sign meets it.
  float rest[2], whole[2];
  for (int i = 0; i < 2; ++i) {
    const float value = from.row(row)[column + i];
    rest[i] = isfinite(value) ? value : 0;
    whole[i] = isnan(value) ? NAN : value;
  }
  const auto top = [](const float (&pair)[2]) {
    return __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
  };
  uint32_t parts[4] = {0, 0, 0, top(whole)};
  for (int part = 0; part < 3; ++part) {
    parts[part] = top(rest);
    for (float& value : rest) value -= __uint_as_float(__float_as_uint(value) & 0xffff0000);
  }
  const int64_t apart = terms.rows == from.rows ? from.columns : from.size();
  constexpr int kLeft[kSplitTerms] = {2, 1, 0, 1, 0, 3};
  constexpr int kRight[kSplitTerms] = {0, 1, 2, 0, 1, 3};
#pragma unroll
  for (int term = 0; term < kSplitTerms; ++term) {
    *reinterpret_cast<uint32_t*>(terms.row<uint16_t>(row) + term * apart + column) =
        side == Side::kLeft ? parts[kLeft[term]] : parts[kRight[term]];
  }
}

// A block takes a warp's width of columns.
__global__ void SumRows(Matrix from, Matrix to) {
  __shared__ float sums[kWarp][kWarp + 1];
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  float sum = 0;
  if (first + threadIdx.x < from.columns) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < from.rows; row += kWarp) {
      sum += from.row(row)[first + threadIdx.x];
    }
  }
  sums[threadIdx.x][threadIdx.y] = sum;
  __syncthreads();
  sum = WarpSum(sums[threadIdx.y][threadIdx.x]);
  if (threadIdx.x == 0 && first + threadIdx.y < from.columns) to.row()[first + threadIdx.y] += sum;
}

__global__ void Activate(Activation activation, Matrix values) {
  if (WarpRow() >= values.rows) return;
  float* row = values.row(WarpRow());
  const LogSumExp whole = OfRows(activation) ? LogSumExp::Of(row, values.columns) : LogSumExp();
  for (int64_t j = threadIdx.x; j < values.columns; j += kWarp) {
    row[j] = activation == Activation::kSoftmax      ? expf(whole.LogShare(row[j]))
             : activation == Activation::kLogSoftmax ? whole.LogShare(row[j])
                                                     : Activated(activation, row[j]);
  }
}

__global__ void ActivateBackward(Activation activation, Matrix outputs, Matrix gradient) {
  if (WarpRow() >= outputs.rows) return;
  const float* y = outputs.row(WarpRow());
  float* dy = gradient.row(WarpRow());
  float sum = 0;
  if (OfRows(activation)) {
    for (int64_t j = threadIdx.x; j < outputs.columns; j += kWarp) {
      sum += activation == Activation::kSoftmax ? dy[j] * y[j] : dy[j];
    }
    sum = WarpSum(sum);
  }
  for (int64_t j = threadIdx.x; j < outputs.columns; j += kWarp) {
    switch (activation) {
      case Activation::kRelu:
        dy[j] = y[j] <= 0 ? 0 : dy[j];
        break;
      case Activation::kTanh:
        dy[j] *= 1 - y[j] * y[j];
        break;
      case Activation::kSigmoid:
        dy[j] *= y[j] * (1 - y[j]);
        break;
      case Activation::kSoftmax:
        dy[j] = y[j] * (dy[j] - sum);
        break;
      case Activation::kLogSoftmax:
        dy[j] -= expf(y[j]) * sum;
        break;
    }
  }
}

}  // namespace

bool HasCodeForDevice() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, SumRows);
  return cudaGetLastError() == cudaSuccess;
}

cudaError_t LaunchCopy(const Matrix& from, const Matrix& to, const CopyOptions& options,
                       cudaStream_t stream) {
  return VisitType(from.type, [&]<typename From>(From) {
    return VisitType(to.type, [&]<typename To>(To) {
      return LaunchOnRows(Copy<From, To>, options.rows(from, to), stream, from, to, options);
    });
  });
}

cudaError_t LaunchSplit(const Matrix& from, Side side, const Matrix& terms, cudaStream_t stream) {
  constexpr int kThreads = 256;
  Split<<<(from.size() / 2 + kThreads - 1) / kThreads, kThreads, 0, stream>>>(from, side, terms);
  return cudaGetLastError();
}

cudaError_t LaunchSumRows(const Matrix& from, const Matrix& to, cudaStream_t stream) {
  SumRows<<<(from.columns + kWarp - 1) / kWarp, dim3(kWarp, kWarp), 0, stream>>>(from, to);
  return cudaGetLastError();
}

cudaError_t LaunchActivate(Activation activation, const Matrix& values, cudaStream_t stream) {
  return LaunchOnRows(Activate, values.rows, stream, activation, values);
}

cudaError_t LaunchActivateBackward(Activation activation, const Matrix& y, const Matrix& gradient,
                                   cudaStream_t stream) {
  return LaunchOnRows(ActivateBackward, y.rows, stream, activation, y, gradient);
}

}  // namespace rondo::cuda
