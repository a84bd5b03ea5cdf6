#include "kernels/cpu/backend.h"

#include <malloc.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#include "base/format.h"
#include "base/host_memory.h"
#include "kernels/cpu/learning.h"
#include "kernels/cpu/passes.h"

namespace rondo::cpu {
namespace {

// Huge pages spare the TLB, and spread a block evenly over the second-level cache.
void* AllocateOnHost(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  void* block = nullptr;
  if (!HostMemory::HasRoom(bytes) ||
      posix_memalign(&block, bytes < kHugePage ? kCacheLine : kHugePage, bytes) != 0)
    return nullptr;
  if (bytes >= kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
  HostMemory::Count(static_cast<int64_t>(malloc_usable_size(block)));
  return block;
}

void ReleaseOnHost(void* block) {
  HostMemory::Count(-static_cast<int64_t>(malloc_usable_size(block)));
  std::free(block);
}

int64_t RowAt(const Matrix& indices, int64_t i) {
  return indices.data == nullptr ? i : *indices.row<int32_t>(i);
}

class CpuLayer : public Layer {
 public:
  CpuLayer(Backend& backend, Workers& workers, const InstructionSet& kernels, PackedLayer packed)
      : backend_(backend),
        workers_(workers),
        kernels_(kernels),
        packed_(std::move(packed)),
        parameters_(packed_.spec.parameters()) {}

  std::string_view kernel(const Load& /*load*/) const override { return kernels_.name; }

  int64_t TapeBytes(const Window& window) override {
    return window.tokens() * packed_.Tape(nullptr, 0).stride * SizeOf(DType::kF32);
  }

  void Forward(const ForwardArguments& arguments) override {
    RunForward(backend_, TeamFor(arguments.window), packed_, arguments);
  }

  void Backward(const BackwardArguments& arguments) override {
    if (packed_.quantized()) {
      backend_.Record(Fail(Code::kUnimplemented, "an int8 layer has no backward pass"));
      return;
    }
    RunBackward(backend_, TeamFor(arguments.forward.window), packed_, arguments);
  }

 private:
  Team TeamFor(const Window& window) const {
    return {workers_, kernels_, Team::Cost(window.tokens(), parameters_)};
  }

  Backend& backend_;
  Workers& workers_;
  const InstructionSet& kernels_;
  PackedLayer packed_;
  int64_t parameters_;
};

}  // namespace

Backend::Backend(const Options& options)
    : rondo::Backend(
          {.name = "cpu",
           .description = Format("{} x {}", options.threads, options.instruction_set->name),
           .window_work = int64_t{options.threads} << 28},
          {AllocateOnHost, ReleaseOnHost, options.memory_limit}),
      kernels_(*options.instruction_set),
      workers_(options.threads) {}

Result<std::unique_ptr<Layer>> Backend::MakeLayer(const LayerSpec& spec,
                                                  const LayerWeights& weights) {
  std::unique_ptr<Layer> made;
  RunToEnd(PackLayer(spec, weights, made));
  return made;
}

Resumable Backend::PackLayer(LayerSpec spec, const LayerWeights& weights,
                             std::unique_ptr<Layer>& made) {
  PackedLayer packed{spec};
  co_yield std::ranges::elements_of(packed.Pack(*this, kernels_.panel_width, weights));
  made = std::make_unique<CpuLayer>(*this, workers_, kernels_, std::move(packed));
}

void Backend::Upload(const void* from, const Matrix& to) {
  if (ok() && !to.empty()) std::memcpy(to.data, from, to.bytes());
}

void Backend::Download(const Matrix& from, void* to) {
  if (ok() && !from.empty()) std::memcpy(to, from.data, from.bytes());
}

void Backend::Zero(const Matrix& matrix) {
  if (ok() && !matrix.empty()) std::memset(matrix.data, 0, matrix.bytes());
}

void Backend::Copy(const Matrix& from, const Matrix& to, const CopyOptions& options) {
  if (!ok() || from.empty() || to.empty()) return;
  for (int64_t i = 0; i < options.rows(from, to); ++i) {
    const Matrix source = from.Rows(RowAt(options.from_rows, i), 1);
    const Matrix target = to.Rows(RowAt(options.to_rows, i), 1);
    if (options.add) {
      std::transform(source.row(), source.row() + to.columns, target.row(), target.row(),
                     std::plus());
    } else {
      Convert(source.data, from.type, target.data, to.type, to.columns);
    }
  }
}

void Backend::Multiply(const Matrix& a, const Matrix& b, const Matrix& to,
                       MultiplyOptions options) {
  if (!ok() || a.empty() || to.empty()) return;
  const int64_t depth = options.transpose_a ? a.rows : a.columns;
  std::atomic<dnnl_status_t> failure = dnnl_success;
  const Team team(workers_, kernels_, Team::Cost(to.rows, to.columns * depth));
  team.ForShares({to.rows, to.columns}, depth, [&](int /*worker*/, const Block& share) {
    const int openmp_threads = omp_get_max_threads();
    omp_set_num_threads(1);  // Threads of oneDNN's own would compete with ours.
    const dnnl_status_t status = dnnl_sgemm(
        options.transpose_a ? 'T' : 'N', options.transpose_b ? 'T' : 'N', share.rows, share.columns,
        depth, 1, options.transpose_a ? a.row() + share.row : a.row(share.row), a.stride,
        options.transpose_b ? b.row(share.column) : b.row() + share.column, b.stride,
        options.add ? 1 : 0, share.Of(to).row(), to.stride);
    omp_set_num_threads(openmp_threads);
    if (status != dnnl_success) failure = status;
  });
  if (failure != dnnl_success) {
    Record(Fail(Code::kInternal, "oneDNN's matrix product failed with status {}", int{failure}));
  }
}

void Backend::SumRows(const Matrix& from, const Matrix& to) {
  if (!ok() || to.empty()) return;
  std::vector<double> sums(to.row(), to.row() + to.columns);
  for (int64_t i = 0; i < from.rows; ++i) {
    std::transform(sums.begin(), sums.end(), from.row(i), sums.begin(), std::plus());
  }
  std::ranges::copy(sums, to.row());
}

void Backend::Activate(Activation activation, const Matrix& values) {
  if (ok()) kernels_.activate(activation, values);
}

void Backend::ActivateBackward(Activation activation, const Matrix& y, const Matrix& gradient) {
  if (ok()) kernels_.activate_backward(activation, y, gradient);
}

void Backend::SumGroups(const Matrix& from, const Groups& groups, const Matrix& to) {
  if (ok()) cpu::SumGroups(from, groups, to);
}

void Backend::SumSquares(const Matrix& from, const Matrix& to) {
  if (ok()) cpu::SumSquares(from, to);
}

void Backend::Score(const Scoring& scoring) {
  if (ok()) cpu::Score(scoring);
}

void Backend::Drop(const Dropout& dropout, const Matrix& values) {
  if (ok() && dropout.rate > 0) cpu::Drop(dropout, values);
}

void Backend::Descend(const Descent& descent) {
  if (ok()) cpu::Descend(descent);
}

}  // namespace rondo::cpu
