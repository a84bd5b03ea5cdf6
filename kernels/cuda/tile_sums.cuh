// A tile's place in the recurrence, and which of its sums a thread holds.
#pragma once

#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/passes.cuh"
#include "kernels/cuda/tiled.h"

namespace rondo::cuda {

template <int kCount, typename Visitor>
__device__ __forceinline__ void Unrolled(const Visitor& visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i);
}

// One tile in one turn.
struct Job {
  int turn, band, first_row, first_unit;
  StepRow step;  // Backward's last turn has all sequences, and no tokens.
};

template <Pass kPass, int kPhases>
__device__ StepRow StepRowOfTurn(const TiledArguments& all, int turn) {
  const int step = StepOfTurn(kPass, kPhases, turn, all.steps);
  if (kPass == Pass::kBackward && step < 0) return {0, all.batch};
  return RowOfStep(all.batch, all.steps, all.offsets, step);
}

// A thread has two rows of each product of 64, and a quarter of the units, in runs of kRun. A run
// of one row is a piece. The tensor cores make runs of two, and longer ones take weights in another
// order.
template <typename T, int kRows, int kUnits, int kGates, int kRunUnits>
struct TileSums {
  static constexpr int kRun = kRunUnits;
  static constexpr int kProducts = kRows / kProductRows, kColumns = kUnits * kGates;
  static constexpr int kOwnRows = 2 * kProducts, kOwnRuns = kUnits / 4 / kRun;
  static constexpr int kPieces = kOwnRows * kOwnRuns;  // Those of the same units are neighbours.

  __device__ static int RowOf(const Job& job, int piece) {
    const int own = piece % kOwnRows;
    return job.first_row + threadIdx.x / kWarp % 4 * kWarpRows + threadIdx.x % kWarp / 4 +
           own / 2 * kProductRows + own % 2 * 8;
  }
  __device__ static int UnitOf(const Job& job, int piece) {
    return job.first_unit + threadIdx.x % 4 * kRun + piece / kOwnRows * 4 * kRun;
  }

  __device__ T& At(int piece, int unit, int gate = 0) {
    const int own = piece % kOwnRows, run = piece / kOwnRows * kGates + gate;
    return products[own / 2][run * 2 * kRun + unit / 2 * 4 + own % 2 * 2 + unit % 2];
  }

  T products[kProducts][kColumns / 2];
};

// What both passes know of a job.
template <typename Equations, Pass kWhich, typename Sums>
class TileBase {
 public:
  static constexpr Pass kPass = kWhich;
  static constexpr Cell kCell = Equations::kCell;
  static constexpr int kPhases = Problem{kCell}.phases();

  __device__ TileBase(const Equations& equations, const TiledArguments& all, const Job& job)
      : equations_(equations),
        all_(all),
        own_(all.directions[blockIdx.y]),
        memory_(own_.memory),
        job_(job),
        phase_(job.turn % kPhases) {}

 protected:
  static constexpr int kSlots = SlotsOf(kCell);
  static constexpr bool kLstm = kCell == Cell::kLstm, kGru = IsGru(kCell);

  // A unit's slots in memory, for a whole run.
  template <typename T>
  using Stored = Group<std::conditional_t<kSlots == 1, float, T>, Sums::kRun * kSlots>;

  __device__ int RowOf(int piece) const { return Sums::RowOf(job_, piece); }
  __device__ int UnitOf(int piece) const { return Sums::UnitOf(job_, piece); }
  __device__ bool HasUnits(int piece) const { return UnitOf(piece) < all_.problem.padded; }
  __device__ bool Runs(int piece) const {
    return RowOf(piece) < job_.step.running && HasUnits(piece);
  }

  // Where a piece lies in a matrix of U columns whose row for the first sequence is given.
  __device__ int64_t Place(int piece, int first_row = 0, int rows_each = 1) const {
    return int64_t{first_row + RowOf(piece) * rows_each} * all_.problem.padded + UnitOf(piece);
  }
  __device__ int64_t TokenPlace(int piece) const { return Place(piece, job_.step.first_token); }

  // The start of its row in the next turn's operand.
  __device__ int64_t NextOperandRow(int piece) const {
    return int64_t{(job_.turn + 1) % 2 * all_.batch + RowOf(piece)} * all_.operand_stride;
  }

  // A reset-before GRU's two values.
  struct Between {
    Group<float, Sums::kRun> first, second;
  };
  __device__ void LoadBetween(int piece, Between& to) const {
    if (kPhases == 1 || phase_ == 0) return;
    to.first.Load(own_.between, Place(piece, 0, 2));
    to.second.Load(own_.between, Place(piece, 1, 2));
  }
  __device__ void StoreBetween(int piece, const Between& from) const {
    from.first.Store(own_.between, Place(piece, 0, 2));
    from.second.Store(own_.between, Place(piece, 1, 2));
  }

  const Equations equations_;
  const TiledArguments& all_;
  const TiledDirection& own_;
  const Direction& memory_;
  const Job job_;
  const int phase_;
};

}  // namespace rondo::cuda
