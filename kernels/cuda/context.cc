#include "kernels/cuda/context.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/format.h"
#include "kernels/cpu/processors.h"
#include "kernels/cpu/workers.h"
#include "kernels/cuda/operations.h"

namespace rondo::cuda {
namespace {

// Staging goes through one half of the pinned memory, waits for the GPU, and takes the other. So
// whatever the host still holds lies in the half that it has just left.
constexpr int64_t kHalfBytes = 4 * Staged::kMostInPlace;

// So many threads together copy about as fast as a GPU's link does.
constexpr int kMostCopiers = 6;
constexpr int64_t kLeastCopiedBytes = 128 << 10;  // By each.

void* AllocateOnDevice(int64_t bytes) {
  void* block = nullptr;
  return RONDO_CUDA(cudaMalloc, &block, bytes) ? block : nullptr;
}

}  // namespace

Result<Context::Resources> Context::Acquire(int ordinal, int64_t arena_bytes) {
  Resources all{ordinal};
  RONDO_TRY(RONDO_CUDA(cudaSetDevice, ordinal));
  RONDO_TRY(RONDO_CUDA(cudaGetDeviceProperties, &all.properties, ordinal));
  if (!HasCodeForDevice()) {
    return Fail(Code::kFailedPrecondition,
                "this build has no machine code for {}; build it with --archs {}{}{}",
                all.properties.name, all.properties.major, all.properties.minor,
                all.properties.major == 9 ? "a" : "");
  }
  RONDO_TRY(RONDO_CUDA(cudaStreamCreateWithFlags, std::out_ptr(all.stream), cudaStreamNonBlocking));
  RONDO_TRY(RONDO_CUDA(cudaEventCreate, std::out_ptr(all.start)));
  RONDO_TRY(RONDO_CUDA(cudaEventCreate, std::out_ptr(all.stop)));
  for (auto& mark : all.marks)
    RONDO_TRY(RONDO_CUDA(cudaEventCreateWithFlags, std::out_ptr(mark), cudaEventDisableTiming));
  RONDO_ASSIGN(all.blas, Blas::Create(all.stream.get()));
  RONDO_TRY(RONDO_CUDA(cudaHostAlloc, std::out_ptr(all.pinned), 2 * kHalfBytes + arena_bytes,
                       cudaHostAllocMapped));
  all.arena = {static_cast<std::byte*>(all.pinned.get()) + 2 * kHalfBytes,
               static_cast<size_t>(arena_bytes)};
  return all;
}

Context::Context(Resources resources, int64_t memory_limit, bool hopper)
    : Backend({.name = Format("cuda:{}", resources.ordinal),
               .description = resources.properties.name,
               .narrow_activations = true,
               .window_work = int64_t{1} << 39},
              {AllocateOnDevice, cudaFree, memory_limit}),
      resources_(std::move(resources)),
      arena_(resources_.arena),
      copiers_(std::make_unique<cpu::Workers>(std::min(cpu::AvailableThreads() / 2, kMostCopiers))),
      hopper_(hopper) {}

Context::~Context() = default;

Result<double> Context::Time(const std::function<void()>& work) {
  Record(RONDO_CUDA(cudaEventRecord, resources_.start.get(), stream()));
  work();
  Record(RONDO_CUDA(cudaEventRecord, resources_.stop.get(), stream()));
  RONDO_TRY(Finish());
  float milliseconds = 0;
  RONDO_TRY(RONDO_CUDA(cudaEventElapsedTime, &milliseconds, resources_.start.get(),
                       resources_.stop.get()));
  return milliseconds * 1e3;
}

void Context::Wait() {
  Status status = RONDO_CUDA(cudaStreamSynchronize, stream());
  // An error that a kernel caused stays with the context, and is returned again.
  if (!status) broken_ = !RONDO_CUDA(cudaStreamSynchronize, stream());
  Record(std::move(status));
}

int64_t Context::Mark() {
  const auto mark = static_cast<int64_t>(marks_++ % resources_.marks.size());
  Record(RONDO_CUDA(cudaEventRecord, resources_.marks[mark].get(), stream()));
  return mark;
}

// An event that has been used again stands for a later point, which is safe.
bool Context::Reached(int64_t mark) {
  const cudaError_t state = cudaEventQuery(resources_.marks[mark].get());
  if (state == cudaErrorNotReady) return false;
  if (state != cudaSuccess || !ok()) Wait();
  return true;
}

Staged Context::Stage(DType type, Extent extent) {
  Staged staged{{nullptr, type, extent.rows, extent.columns}};
  if (staged.bytes() > Staged::kMostInPlace) return Backend::Stage(type, extent);
  if (staged_ + staged.bytes() > kHalfBytes) {
    Wait();
    half_ ^= 1;
    staged_ = 0;
  }
  staged.data = static_cast<std::byte*>(resources_.pinned.get()) + half_ * kHalfBytes + staged_;
  staged_ += HostArena::Padded(staged.bytes());
  return staged;
}

// From pinned memory it returns at once, and from any other once it is done with that.
void Context::Upload(const void* from, const Matrix& to) {
  if (!ok() || to.empty()) return;
  Record(RONDO_CUDA(cudaMemcpyAsync, to.data, from, to.bytes(), cudaMemcpyHostToDevice, stream()));
}

void Context::Download(const Matrix& from, void* to) {
  if (!ok() || from.empty()) return;
  BeginDownload(from, to);
  Wait();
}

void Context::BeginDownload(const Matrix& from, void* to) {
  if (!ok() || from.empty()) return;
  Record(
      RONDO_CUDA(cudaMemcpyAsync, to, from.data, from.bytes(), cudaMemcpyDeviceToHost, stream()));
}

// Each thread takes an equal share of all the bytes.
void Context::CopyOnHost(std::span<const HostCopy> copies) {
  int64_t total = 0;
  for (const HostCopy& copy : copies) total += copy.bytes;
  const auto shares =
      static_cast<int>(std::clamp<int64_t>(total / kLeastCopiedBytes, 1, copiers_->count()));
  copiers_->Run(shares, [&](int share) {
    int64_t first = total * share / shares, end = total * (share + 1) / shares;
    for (const auto& [from, to, bytes] : copies) {
      if (const int64_t skipped = std::max<int64_t>(first, 0); skipped < std::min(end, bytes)) {
        std::memcpy(static_cast<std::byte*>(to) + skipped,
                    static_cast<const std::byte*>(from) + skipped, std::min(end, bytes) - skipped);
      }
      first -= bytes;
      end -= bytes;
    }
  });
}

void Context::Zero(const Matrix& matrix) {
  if (!ok() || matrix.empty()) return;
  Record(RONDO_CUDA(cudaMemsetAsync, matrix.data, 0, matrix.bytes(), stream()));
}

void Context::Copy(const Matrix& from, const Matrix& to, const CopyOptions& options) {
  if (!ok() || from.empty() || to.empty()) return;
  Record(RONDO_CUDA(LaunchCopy, from, to, options, stream()));
}

void Context::Multiply(const Matrix& a, const Matrix& b, const Matrix& to,
                       MultiplyOptions options) {
  if (!ok() || a.empty() || to.empty()) return;
  // The tensor cores of many other GPUs are not six times as fast as their f32 units.
  const bool split = properties().major == 9 && SplitProduct::Pays(a, to, options);
  Record(split ? split_.Multiply(resources_.blas, stream(), a, b, to, options)
               : resources_.blas.Multiply(a, b, to, options));
}

void Context::SumRows(const Matrix& from, const Matrix& to) {
  if (ok() && !to.empty()) Record(RONDO_CUDA(LaunchSumRows, from, to, stream()));
}

void Context::Activate(Activation activation, const Matrix& values) {
  if (ok() && !values.empty()) Record(RONDO_CUDA(LaunchActivate, activation, values, stream()));
}

void Context::ActivateBackward(Activation activation, const Matrix& y, const Matrix& gradient) {
  if (!ok() || y.empty()) return;
  Record(RONDO_CUDA(LaunchActivateBackward, activation, y, gradient, stream()));
}

void Context::SumGroups(const Matrix& from, const Groups& groups, const Matrix& to) {
  if (!ok() || groups.to_rows.empty() || to.empty()) return;
  Record(RONDO_CUDA(LaunchSumGroups, from, groups, to, stream()));
}

void Context::SumSquares(const Matrix& from, const Matrix& to) {
  if (ok() && !to.empty()) Record(RONDO_CUDA(LaunchSumSquares, from, to, stream()));
}

void Context::Score(const Scoring& scoring) {
  if (ok() && !scoring.y.empty()) Record(RONDO_CUDA(LaunchScore, scoring, stream()));
}

void Context::Drop(const Dropout& dropout, const Matrix& values) {
  if (!ok() || values.empty() || dropout.rate == 0) return;
  Record(RONDO_CUDA(LaunchDrop, dropout, values, stream()));
}

void Context::Descend(const Descent& descent) {
  if (ok() && !descent.weights.empty()) Record(RONDO_CUDA(LaunchDescend, descent, stream()));
}

void Context::Pick(const Matrix& from, const Matrix& sources, const Matrix& to) {
  if (ok() && !to.empty()) Record(RONDO_CUDA(LaunchPick, from, sources, to, stream()));
}

}  // namespace rondo::cuda
