// A recurrence as large products, for a large batch or weights that do not fit on the chip. A job
// is one tile in one turn, and tiling.h says which block takes it. Nothing waits for the whole
// grid.
//
// Two threads of a block load: one the rows of x and of the operand, and one the weights, each into
// its ring. Two warpgroups take the block's jobs in turn, with the sums in their registers, so that
// one applies the cell while the other multiplies.
//
// A job's operand waits for the band's counter of the turn before. The input product needs no
// operand, so it comes first and hides that wait. Through the ring, the same wait orders the state.
// A warpgroup's barrier waits until the other has had the last slice of its job.
#include "kernels/cuda/tiled.h"

#if __CUDA_ARCH__ == 900
#include "kernels/cuda/backward_tile.cuh"
#include "kernels/cuda/forward_tile.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/wgmma.cuh"
#else
#include "kernels/cuda/cells.cuh"
#endif

namespace rondo::cuda {
namespace {

#if __CUDA_ARCH__ == 900

constexpr int kWarps = kWarpgroup / kWarp;
constexpr int kLoaderRegisters = 40, kMultiplierRegisters = 232;

// The block's jobs, one after another.
template <Pass kPass, Cell kCell, Tile kTile>
class Jobs {
  static constexpr int kPhases = Problem{kCell}.phases();

 public:
  __device__ explicit Jobs(const TiledArguments& all) : all_(all) {
    Enter(0);
    Settle();
  }

  __device__ bool done() const { return turn_ == turns(); }
  __device__ void Advance() {
    index_ += gridDim.x;
    Settle();
  }

  __device__ Job job() const {
    const int band = index_ / all_.tiling.across;
    return {turn_, band, band * kTile.rows, int(index_ % all_.tiling.across) * kTile.units, step_};
  }
  // Backward, a band has no operand in its first turn.
  __device__ int state_slices() const {
    return kPass == Pass::kForward || index_ < earlier_count_ ? all_.tiling.state_slices : 0;
  }
  // That of the first sequence.
  __device__ int operand_row() const {
    return OperandIsOnTape(kCell, kPass) ? earlier_token_ : turn_ % 2 * all_.batch;
  }
  __device__ int* counter(int turn) const {
    return all_.directions[blockIdx.y].counters + job().band * turns() + turn;
  }

 private:
  __device__ int turns() const { return all_.steps * kPhases + (kPass == Pass::kBackward); }

  __device__ void Enter(int turn) {
    turn_ = turn;
    earlier_token_ = step_.first_token;
    step_ = StepRowOfTurn<kPass, kPhases>(all_, turn);
    earlier_count_ = count_;
    count_ = (step_.running + kTile.rows - 1) / kTile.rows * all_.tiling.across;
  }

  __device__ void Settle() {
    while (!done() && index_ >= count_) {
      index_ -= count_;
      Enter(turn_ + 1);
    }
  }

  const TiledArguments& all_;
  int turn_, earlier_token_;
  StepRow step_ = {};
  unsigned index_ = blockIdx.x, count_ = 0, earlier_count_;  // Within a turn.
};

struct SharedParts {
  static constexpr int kRingBarriers = kMaxStages * Ring::kBarrierBytes;
  static_assert(2 * kRingBarriers + 8 <= Tiling::kBarrierBytes);

  __device__ explicit SharedParts(const Tiling& at)
      : base((ptx::SharedMemory() + Tiling::kAlignment - 1) & ~(Tiling::kAlignment - 1U)),
        rows(base + at.row_ring(), at.row_bytes(), at.row_stages, base),
        weights(base + at.weight_ring(), at.weight_bytes, at.weight_stages, base + kRingBarriers),
        resident(base + at.resident_weights()),
        resident_full(base + 2 * kRingBarriers) {}

  const ptx::Shared base;
  Ring rows, weights;
  const ptx::Shared resident, resident_full;
};

template <typename Jobs>
__device__ void LoadRows(const TiledArguments& all, Ring ring) {
  const Tiling& at = all.tiling;
  const TiledDirection& own = all.directions[blockIdx.y];
  const int part = blockIdx.x % at.sharers * (at.rows / at.sharers);
  const auto load = [&](const CUtensorMap& from, int first_row, int slices) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, ring.Advance()) {
      ring.Reserve();
      ptx::LoadBox(ring.slot() + part * kSliceBytes, &from, slice * kSliceBytes, first_row + part,
                   ring.full(), at.sharers);
    }
  };
  for (Jobs jobs(all); !jobs.done(); jobs.Advance()) {
    const Job job = jobs.job();
    load(own.x, job.step.first_token + job.first_row, at.input_slices);
    if (job.turn > 0 && jobs.state_slices() > 0)
      ptx::AwaitCount(jobs.counter(job.turn - 1), at.across * kWarps);
    load(own.operand, jobs.operand_row() + job.first_row, jobs.state_slices());
  }
}

template <typename Jobs, int kQuads>
__device__ void LoadWeights(const TiledArguments& all, SharedParts shared) {
  const Tiling& at = all.tiling;
  const TiledDirection& own = all.directions[blockIdx.y];
  Jobs jobs(all);
  const auto copy = [&](ptx::Shared to, const CUtensorMap& from, int first_unit, int slice,
                        ptx::Shared barrier) {
    Unrolled<kQuads>([&](int quad) {
      ptx::LoadBoxOfFive(to + quad * (at.weight_bytes / kQuads), &from, slice * kSliceBytes,
                         (first_unit + quad * kQuadUnits) / kUnitGroup, barrier);
    });
  };
  ptx::ExpectBytes(shared.resident_full, at.resident * at.weight_bytes);
#pragma unroll 1
  for (int slice = 0; slice < at.resident; ++slice) {
    copy(shared.resident + slice * at.weight_bytes, own.recurrent_weights,
         blockIdx.x % at.across * kQuads * kQuadUnits, slice, shared.resident_full);
  }
  for (Ring& ring = shared.weights; !jobs.done(); jobs.Advance()) {
    const int first_unit = jobs.job().first_unit;
    const auto load = [&](const CUtensorMap& from, int slice, int end) {
#pragma unroll 1
      for (; slice < end; ++slice, ring.Advance()) {
        ring.Reserve();
        copy(ring.slot(), from, first_unit, slice, ring.full());
      }
    };
    load(own.input_weights, 0, at.input_slices);
    load(own.recurrent_weights, at.resident, jobs.state_slices());
  }
}

// A warpgroup's products. One slice runs while the next is issued, and is released after that.
template <typename Operand, typename Products>
class Multiplier {
 public:
  __device__ Multiplier(const Tiling& tiling, const SharedParts& shared)
      : tiling_(tiling), shared_(shared) {}

  // Passes over the other warpgroup's job.
  __device__ void Skip(int state_slices) {
    shared_.rows.Skip(tiling_.input_slices + state_slices);
    shared_.weights.Skip(tiling_.input_slices + max(state_slices - tiling_.resident, 0));
  }

  // Adds that many slices of x, and then of the operand. Calls `first` once the operand has begun
  // to arrive, and `last` once all has.
  template <typename First, typename Last>
  __device__ __forceinline__ void Multiply(Products& sums, int input_slices, int state_slices,
                                           const First& first, const Last& last) {
    if (input_slices + state_slices == 0) return last(), first();
    for (auto& product : sums.products) ptx::Pin(product);
    Held earlier;
    int slice = -input_slices;
#pragma unroll 1
    do {
      Held held = {shared_.rows.empty()};
      ptx::Shared weights = shared_.resident + slice * tiling_.weight_bytes;
      if (slice < 0 || slice >= tiling_.resident) {
        shared_.weights.Await();
        weights = shared_.weights.slot(), held.weights = shared_.weights.empty();
        shared_.weights.Advance();
      }
      shared_.rows.Await();
      Issue(sums, ptx::DescribeSwizzled(shared_.rows.slot()), ptx::DescribeSwizzled(weights));
      shared_.rows.Advance();
      if (slice == 0) first();
      ptx::AwaitProductsBut<1>();
      Release(earlier);
      earlier = held;
    } while (++slice < state_slices);
    last();
    ptx::AwaitProductsBut<0>();
    for (auto& product : sums.products) ptx::Pin(product);
    Release(earlier);
  }

 private:
  struct Held {
    ptx::Shared rows = 0, weights = 0;  // The slots' barriers, or zero.
  };

  __device__ __forceinline__ static void Issue(Products& sums, uint64_t rows, uint64_t weights) {
    constexpr int kStep = 32, kProductBytes = kProductRows * kSliceBytes;
    ptx::BeginProducts();
    Unrolled<kSliceBytes / kStep * Products::kProducts>([&](int at) {
      const int first = at / Products::kProducts * kStep, product = at % Products::kProducts;
      ptx::MultiplyShared<Operand>(sums.products[product],
                                   rows + (product * kProductBytes + first) / 16,
                                   weights + first / 16);
    });
    ptx::CommitProducts();
  }

  __device__ void Release(const Held& held) const {
    const int lane = threadIdx.x % kWarp;
    if (held.rows != 0 && lane < tiling_.sharers) ptx::ArriveInBlock(held.rows, lane);
    if (held.weights != 0 && lane == 0) ptx::ArriveAt(held.weights);
  }

  const Tiling& tiling_;
  SharedParts shared_;
};

template <typename Jobs, typename Work, typename Equations>
__device__ __forceinline__ void TakeJobs(const TiledArguments& all, const SharedParts& shared,
                                         const Equations& equations) {
  const int own = ptx::Kept(threadIdx.x / kWarpgroup - 1);
  const int own_barrier = 1 + own, other_barrier = 2 - own;
  Multiplier<typename Work::Operand, typename Work::Products> multiplier(all.tiling, shared);
  Jobs jobs(all);
  const auto skip = [&] {
    if (jobs.done()) return;
    multiplier.Skip(jobs.state_slices());
    jobs.Advance();
  };
  if (own == 1) {
    if (!jobs.done()) ptx::Arrive(other_barrier, 2 * kWarpgroup);
    skip();
  }
  ptx::WaitForPhase(shared.resident_full, 0);
  for (int room = own; !jobs.done(); skip(), room ^= 2) {
    const Job job = jobs.job();
    int* const counter = jobs.counter(job.turn);
    const int state_slices = jobs.state_slices();
    jobs.Advance();
    Work work(equations, all, job);
    work.Begin(shared.base + Tiling::kBarrierBytes + room * Tiling::kScalesBytes);
    ptx::Sync(own_barrier, 2 * kWarpgroup);
    int input_slices = all.tiling.input_slices;
    if constexpr (Work::kSeparates) {
      multiplier.Multiply(work.products(), input_slices, 0, [] {}, [] {});
      work.Separate();
      input_slices = 0;
    }
    if (Work::kPass == Pass::kForward) __builtin_assume(input_slices + state_slices > 0);
    multiplier.Multiply(
        work.products(), input_slices, state_slices, [&] { work.Fetch(); },
        [&] {
          if (!jobs.done()) ptx::Arrive(other_barrier, 2 * kWarpgroup);
        });
    work.Finish();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) ptx::CountAndRelease(counter);
  }
}

template <typename Equations, typename Element, Pass kPass, Tile kTile>
__device__ __forceinline__ void Run(const TiledArguments& all, const Equations& equations) {
  using Work = std::conditional_t<kPass == Pass::kForward,
                                  ForwardTile<Equations, Element, kTile.rows, kTile.units>,
                                  BackwardTile<Equations, kTile.rows, kTile.units>>;
  using Own = Jobs<kPass, Equations::kCell, kTile>;
  const SharedParts shared(all.tiling);
  if (threadIdx.x == 0) {
    shared.rows.Initialize(kWarps * all.tiling.sharers);
    shared.weights.Initialize(kWarps);
    ptx::InitBarrier(shared.resident_full);
    ptx::FenceForBulkCopy();
  }
  ptx::SyncCluster();
  if (const int warp = ptx::Kept(threadIdx.x / kWarp); warp < kWarps) {
    ptx::GiveUpRegisters<kLoaderRegisters>();
    if (warp == 0 && ptx::IsElected()) LoadRows<Own>(all, shared.rows);
    if (warp == 1 && ptx::IsElected()) LoadWeights<Own, kTile.units / kQuadUnits>(all, shared);
  } else {
    ptx::TakeRegisters<kMultiplierRegisters>();
    TakeJobs<Own, Work>(all, shared, equations);
    ptx::SyncCluster();  // Until then, other blocks arrive at this one's barriers.
  }
}

#endif

template <typename Equations, typename Element, Pass kPass, int kRows, int kUnits>
__global__ void __launch_bounds__(kTiledThreads, 1)
    Tiled([[maybe_unused]] const __grid_constant__ TiledArguments all) {
#if __CUDA_ARCH__ == 900
  Equations equations;
  if constexpr (SlotsOf(Equations::kCell) == 1) equations.cell = all.problem.cell;
  Run<Equations, Element, kPass, Tile{kRows, kUnits}>(all, equations);
#endif
}

template <typename Equations, typename Element, Pass kPass, int kIndex = 0>
const void* KernelOf(int tile) {
  constexpr auto kTiles = TilesOf({Equations::kCell, DType::kF16, kPass});
  if constexpr (kIndex + 1 < kTiles.size()) {
    if (tile > kIndex) return KernelOf<Equations, Element, kPass, kIndex + 1>(tile);
  }
  return reinterpret_cast<const void*>(
      Tiled<Equations, Element, kPass, kTiles[kIndex].rows, kTiles[kIndex].units>);
}

template <typename Equations>
const void* KernelOf(const Problem& problem, int tile) {
  if (problem.pass == Pass::kBackward) return KernelOf<Equations, __half, Pass::kBackward>(tile);
  if constexpr (Gates(Equations::kCell) > 1) {
    if (problem.precision == DType::kI8) return KernelOf<Equations, int8_t, Pass::kForward>(tile);
  }
  return problem.precision == DType::kF16
             ? KernelOf<Equations, __half, Pass::kForward>(tile)
             : KernelOf<Equations, __nv_bfloat16, Pass::kForward>(tile);
}

}  // namespace

const void* TiledKernel(const Problem& problem, int tile) {
  using F = Squash<false>;
  if (problem.cell == Cell::kLstm) return KernelOf<Lstm<F>>(problem, tile);
  if (problem.cell == Cell::kGru) return KernelOf<Gru<F, Cell::kGru>>(problem, tile);
  return problem.cell == Cell::kGruResetBefore
             ? KernelOf<Gru<F, Cell::kGruResetBefore>>(problem, tile)
             : KernelOf<PlainRnn<F>>(problem, tile);
}

}  // namespace rondo::cuda
