// The kernels that training adds. Score, SumSquares and Drop give a warp a row, SumGroups gives a
// block a warp's width of one group, and the others give a thread an element. Sums are taken in a
// fixed order.
#include <cfloat>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/rows.cuh"

namespace rondo::cuda {
namespace {

using namespace rows;

constexpr int kThreads = 256;

unsigned BlocksFor(int64_t elements) { return (elements + kThreads - 1) / kThreads; }

__device__ int64_t ThreadElement() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void SumGroups(Matrix from, Groups groups, Matrix to) {
  __shared__ float sums[kRowsPerBlock][kWarp];
  const int64_t column = int64_t{blockIdx.y} * kWarp + threadIdx.x;
  const int32_t end = *groups.starts.row<int32_t>(blockIdx.x + 1);
  float sum = 0;
  if (column < to.columns) {
#pragma unroll 8
    for (int32_t i = *groups.starts.row<int32_t>(blockIdx.x) + threadIdx.y; i < end;
         i += kRowsPerBlock) {
      sum += from.row(*groups.members.row<int32_t>(i))[column];
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= to.columns) return;
  for (int warp = 1; warp < kRowsPerBlock; ++warp) sum += sums[warp][threadIdx.x];
  to.row(*groups.to_rows.row<int32_t>(blockIdx.x))[column] += sum;
}

__global__ void SumSquares(Matrix from, Matrix to) {
  if (WarpRow() >= from.rows) return;
  const float* row = from.row(WarpRow());
  float sum = 0;
#pragma unroll 8
  for (int64_t j = threadIdx.x; j < from.columns; j += kWarp) sum += row[j] * row[j];
  sum = WarpSum(sum);
  if (threadIdx.x == 0) *to.row(WarpRow()) = sum;
}

// These two return the row's loss, and write its gradient.

__device__ float SumTerms(const Scoring& in, float* dy) {
  float sum = 0;
  for (int64_t j = threadIdx.x; j < in.y.columns; j += kWarp) {
    const Scoring::Term term = in.TermAt(WarpRow(), j);
    sum += term.loss;
    dy[j] = term.slope * in.scale;
  }
  return WarpSum(sum);
}

__device__ float CrossEntropy(const Scoring& in, const float* y, float* dy) {
  const int32_t target = *in.targets.row<int32_t>(WarpRow());
  const auto write = [&](auto gradient) {
    for (int64_t j = threadIdx.x; j < in.y.columns; j += kWarp) dy[j] = gradient(j) * in.scale;
  };
  if (target < 0) {
    for (int64_t j = threadIdx.x; j < in.y.columns; j += kWarp) dy[j] = 0;
    return 0;
  }
  if (in.loss == Loss::kCrossEntropyOfProbabilities) {
    const float probability = y[target] < FLT_MIN ? FLT_MIN : y[target];  // A NaN stays.
    write([&](int64_t j) { return j == target ? -1 / probability : 0; });
    return -logf(probability);
  }
  const LogSumExp whole = LogSumExp::Of(y, in.y.columns);
  write([&](int64_t j) { return expf(whole.LogShare(y[j])) - (j == target); });
  return -whole.LogShare(y[target]);
}

__global__ void Score(Scoring in) {
  if (WarpRow() >= in.y.rows) return;
  const float* y = in.y.row(WarpRow());
  float* dy = in.dy.row(WarpRow());
  const float loss = OfClasses(in.loss) ? CrossEntropy(in, y, dy) : SumTerms(in, dy);
  if (threadIdx.x == 0) *in.losses.row(WarpRow()) = loss;
}

__global__ void Drop(Dropout dropout, Matrix values) {
  if (WarpRow() >= values.rows) return;
  for (int64_t j = threadIdx.x; j < values.columns; j += kWarp)
    values.row(WarpRow())[j] *= dropout.FactorAt(WarpRow(), j);
}

__global__ void Descend(Descent descent) {
  if (ThreadElement() >= descent.weights.size()) return;
  descent.Apply(ThreadElement(), [](float value) { return sqrtf(value); });
}

template <typename To>
__global__ void Pick(Matrix from, Matrix sources, Matrix to) {
  if (ThreadElement() >= to.size()) return;
  const int32_t source = sources.row<int32_t>()[ThreadElement()];
  to.row<To>()[ThreadElement()] = To(source == 0 ? 0 : from.row()[source - 1]);
}

}  // namespace

cudaError_t LaunchSumGroups(const Matrix& from, const Groups& groups, const Matrix& to,
                            cudaStream_t stream) {
  const dim3 blocks(groups.to_rows.rows, (to.columns + kWarp - 1) / kWarp);
  SumGroups<<<blocks, dim3(kWarp, kRowsPerBlock), 0, stream>>>(from, groups, to);
  return cudaGetLastError();
}

cudaError_t LaunchSumSquares(const Matrix& from, const Matrix& to, cudaStream_t stream) {
  return LaunchOnRows(SumSquares, from.rows, stream, from, to);
}

cudaError_t LaunchScore(const Scoring& scoring, cudaStream_t stream) {
  return LaunchOnRows(Score, scoring.y.rows, stream, scoring);
}

cudaError_t LaunchDrop(const Dropout& dropout, const Matrix& values, cudaStream_t stream) {
  return LaunchOnRows(Drop, values.rows, stream, dropout, values);
}

cudaError_t LaunchDescend(const Descent& descent, cudaStream_t stream) {
  Descend<<<BlocksFor(descent.weights.size()), kThreads, 0, stream>>>(descent);
  return cudaGetLastError();
}

cudaError_t LaunchPick(const Matrix& from, const Matrix& sources, const Matrix& to,
                       cudaStream_t stream) {
  return VisitType(to.type, [&]<typename To>(To) {
    Pick<To><<<BlocksFor(to.size()), kThreads, 0, stream>>>(from, sources, to);
    return cudaGetLastError();
  });
}

}  // namespace rondo::cuda
