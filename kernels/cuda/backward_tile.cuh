// The backward pass of one tile, with the steps that forward_tile.cuh names. It moves much memory,
// so its runs are short: four neighbouring lanes then fill whole sectors in each access.
#pragma once

#include "kernels/cuda/tile_sums.cuh"

namespace rondo::cuda {

template <typename Equations, int kRows, int kUnits>
class BackwardTile
    : public TileBase<Equations, Pass::kBackward, TileSums<float, kRows, kUnits, 1, 2>> {
  using Sums = TileSums<float, kRows, kUnits, 1, 2>;
  using Base = TileBase<Equations, Pass::kBackward, Sums>;
  using Base::all_, Base::job_, Base::memory_, Base::own_, Base::phase_;
  using Base::kGru, Base::kLstm, Base::kSlots;
  using Slots = typename Equations::Slots;
  static constexpr int kRun = Sums::kRun, kPieces = Sums::kPieces, kOwnRows = Sums::kOwnRows;
  using Values = Group<float, kRun>;
  using Gradients = Group<float, kRun * kSlots>;
  static constexpr int kSends = Gates(Equations::kCell);
  static constexpr int kFetched = std::min(kPieces, 12);  // The pieces whose loads are under way.

 public:
  using Operand = __nv_bfloat16;
  using Products = Sums;
  static constexpr bool kSeparates = false;
  using Base::Base;

  __device__ Products& products() { return sums_; }

  __device__ __forceinline__ void Begin(ptx::Shared /*memory*/) {
    started_ = StepRowOfTurn<Pass::kBackward, Base::kPhases>(all_, job_.turn - 1).running;
    const bool has_dy = phase_ == 0 && !IsLast();
    if (has_dy) PrefetchTape();
    Unrolled<kOwnRows>([&](int own) {
      FindRow(own);
      const float* from = ptx::Now(memory_.dy + this->TokenPlace(own));
      Unrolled<Sums::kOwnRuns>([&](int run) {
        const int piece = run * kOwnRows + own;
        Values dy = {};
        if (has_dy && Runs(piece)) dy.LoadOnce(from, Offset(piece));
        Unrolled<kRun>([&](int unit) { sums_.At(piece, unit) = dy[unit]; });
      });
    });
  }

  __device__ __forceinline__ void Fetch() {
    if (!IsLast()) Unrolled<kFetched>([&](int piece) { FetchPiece(piece); });
  }

  __device__ __forceinline__ void Finish() {
    if (IsLast()) return Unrolled<kPieces>([&](int piece) { StoreFirstGradient(piece); });
    if (job_.step.running > started_) Unrolled<kPieces>([&](int piece) { StartSequence(piece); });
    Unrolled<Sums::kOwnRuns>([&](int run) {
      Gradients total = {};
      Unrolled<kOwnRows>([&](int row) {
        const int piece = run * kOwnRows + row;
        FinishPiece(piece, total);
        if (piece + kFetched < kPieces) FetchPiece(piece + kFetched);
      });
      AddToBias(run * kOwnRows, total);
    });
  }

 private:
  struct Fetched {
    typename Base::template Stored<__half> gates;
    Values carried;
    Values dstate;  // Of an LSTM's c, or of a GRU's h.
  };

  static constexpr int kUnitBytes = sizeof(Fetched::gates) / kRun;

  // From the thread's first unit on. With these, a piece's addresses take no instruction.
  struct Row {
    void* slots;
    const float* carried;
    float* dstate;
    int units;  // Zero where the row does not run.
  };

  __device__ void FindRow(int own) {
    rows_[own] = {
        ptx::Now(static_cast<char*>(memory_.slots) + this->TokenPlace(own) * kUnitBytes),
        ptx::Now(memory_.carried + this->TokenPlace(own)),
        ptx::Now((kLstm ? memory_.c : memory_.h) + this->Place(own)),
        this->RowOf(own) < job_.step.running ? all_.problem.padded - this->UnitOf(own) : 0};
  }
  __device__ static int Offset(int piece) { return piece / kOwnRows * 4 * kRun; }
  __device__ bool Runs(int piece) const { return Offset(piece) < rows_[piece % kOwnRows].units; }

  __device__ bool IsLast() const { return job_.turn == all_.steps * Base::kPhases; }

  // The tape is seldom in the cache, and the products leave time to bring it there.
  __device__ void PrefetchTape() const {
    const int row = job_.first_row + threadIdx.x % kWarpgroup;
    const int units = min(kUnits, all_.problem.padded - job_.first_unit);
    if (row >= min(job_.first_row + kRows, job_.step.running) || units <= 0) return;
    const int64_t place =
        int64_t{job_.step.first_token + row} * all_.problem.padded + job_.first_unit;
    const auto prefetch = [](const void* from, int bytes) {
      for (int at = 0; at < bytes; at += 128) ptx::Prefetch(static_cast<const char*>(from) + at);
    };
    prefetch(static_cast<char*>(memory_.slots) + place * kUnitBytes, units * kUnitBytes);
    if (kSlots > 1) prefetch(memory_.carried + place, units * sizeof(float));
  }

  __device__ __forceinline__ void FetchPiece(int piece) {
    Fetched& to = fetched_[piece % kFetched];
    const Row& row = rows_[piece % kOwnRows];
    to = {};
    if (!Runs(piece)) return;
    to.gates.Load(row.slots, Offset(piece) * kSlots);
    if (kSlots == 1) return;
    to.carried.LoadOnce(row.carried, Offset(piece));
    to.dstate.Load(row.dstate, Offset(piece));
  }

  // In a sequence's first turn, its product is of other rows. The gradient of h takes its place.
  __device__ __forceinline__ void StartSequence(int piece) {
    if (!Runs(piece) || this->RowOf(piece) < started_) return;
    Values dy, dh = {};
    dy.Load(memory_.dy, this->TokenPlace(piece));
    if (!kGru) dh.Load(memory_.h, this->Place(piece));
    Unrolled<kRun>([&](int unit) { sums_.At(piece, unit) = dy[unit] + dh[unit]; });
  }

  // From then on, only a GRU's h has a gradient beside the product.
  __device__ __forceinline__ void StoreFirstGradient(int piece) {
    if (!Runs(piece)) return;
    Values dh = {};
    if (kGru) dh.Load(memory_.h, this->Place(piece));
    Unrolled<kRun>([&](int unit) { dh[unit] += sums_.At(piece, unit); });
    dh.Store(memory_.h, this->Place(piece));
  }

  // A piece that does not run computes too, so that no branch keeps pieces from overlapping.
  __device__ __forceinline__ void FinishPiece(int piece, Gradients& total) {
    const Fetched& in = fetched_[piece % kFetched];
    const Row& row = rows_[piece % kOwnRows];
    const bool runs = Runs(piece), last_phase = phase_ == Base::kPhases - 1;
    typename Base::Between between = {};
    if (runs) this->LoadBetween(piece, between);
    Values dstate;
    Gradients gradients;
    Group<float, kRun * kSends> sent;
    Unrolled<kRun>([&](int unit) {
      Slots gates;
      Unrolled<kSlots>([&](int slot) { gates[slot] = in.gates[unit * kSlots + slot]; });
      UnitState state = {in.dstate[unit], in.dstate[unit], between.first[unit],
                         between.second[unit]};
      const float product = runs ? sums_.At(piece, unit) : 0;
      const Slots d =
          this->equations_.Retreat(phase_, kGru && phase_ == 0 ? product + state.h : product,
                                   this->equations_.Differentiate(gates, in.carried[unit]), state);
      dstate[unit] = kLstm ? state.c : state.h;
      between.first[unit] = state.first, between.second[unit] = state.second;
      const auto sends = RecurrentGradients<Equations::kCell>(phase_, d);
      Unrolled<kSends>([&](int nth) { sent[unit * kSends + nth] = sends[nth]; });
      Unrolled<kSlots>([&](int slot) {
        total[unit * kSlots + slot] += gradients[unit * kSlots + slot] = d[slot];
      });
    });
    if (runs && !OperandIsOnTape(Equations::kCell, Pass::kBackward)) {
      sent.template As<Operand>().Store(own_.operands,
                                        this->NextOperandRow(piece) + this->UnitOf(piece) * kSends);
    }
    if (runs && kSlots > 1) dstate.Store(row.dstate, Offset(piece));
    if (runs && !last_phase) this->StoreBetween(piece, between);
    const auto written = gradients.template As<std::conditional_t<kSlots == 1, float, Operand>>();
    if (runs && last_phase) written.Store(row.slots, Offset(piece) * kSlots);
  }

  // Sums over the warp's rows. Each exchange halves a lane's values, until it has one. That goes to
  // a row which only this tile's turns add to, and they do so in order.
  __device__ __forceinline__ void AddToBias(int piece, Gradients& total) const {
    constexpr int kCount = Gradients::kSize, kSharing = 8 / kCount;
    const int lane = threadIdx.x % kWarp;
    Unrolled<3>([&](int round) {
      const int gap = 16 >> round, half = kCount / 2 >> round;
      const bool upper = (lane & gap) != 0;
      Unrolled<kCount / 2>([&](int at) {
        if (at >= max(half, 1)) return;
        const float low = total[at], high = total[at + half];
        total[at] = (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, gap);
      });
    });
    const int row = job_.band * 4 + threadIdx.x / kWarp % 4;
    const int64_t unit = int64_t{row} * all_.problem.padded + this->UnitOf(piece);
    const bool wanted = memory_.dbias != nullptr && phase_ == Base::kPhases - 1;
    if (wanted && this->HasUnits(piece) && lane / 4 % kSharing == 0)
      atomicAdd(memory_.dbias + unit * kSlots + lane / 4 / kSharing, total[0]);
  }

  Sums sums_;
  Row rows_[kOwnRows];
  Fetched fetched_[kFetched];
  int started_;  // The sequences that have taken a turn.
};

}  // namespace rondo::cuda
