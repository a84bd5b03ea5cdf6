// The backward pass of one tile, with the steps that forward_tile.cuh names.
#pragma once

#include "kernels/cuda/tile_sums.cuh"

namespace rondo::cuda {

template <typename Equations, int kRows, int kUnits>
class BackwardTile
    : public TileBase<Equations, Pass::kBackward, TileSums<float, kRows, kUnits, 1>> {
  using Sums = TileSums<float, kRows, kUnits, 1>;
  using Base = TileBase<Equations, Pass::kBackward, Sums>;
  using Base::all_, Base::job_, Base::memory_, Base::own_, Base::phase_;
  using Base::kGru, Base::kLstm, Base::kSlots;
  using Slots = typename Equations::Slots;
  using Gradients = Group<float, kUnitGroup * kSlots>;
  static constexpr int kPieces = Sums::kPieces, kOwnRows = Sums::kOwnRows;
  static constexpr int kSends = Gates(Equations::kCell);
  static constexpr int kFetched = 2;  // The pieces whose loads are under way.

 public:
  using Operand = __nv_bfloat16;
  using Products = Sums;
  static constexpr bool kSeparates = false;
  using Base::Base;

  __device__ Products& products() { return sums_; }

  __device__ __forceinline__ void Begin() {
    started_ = StepRowOfTurn<Pass::kBackward, Base::kPhases>(all_, job_.turn - 1).running;
    const bool has_dy = phase_ == 0 && !IsLast();
    if (has_dy) PrefetchTape();
    Unrolled<kPieces>([&](int piece) {
      Group<float> dy = {};
      if (has_dy && this->Runs(piece)) dy.Load(memory_.dy, this->TokenPlace(piece));
      Unrolled<kUnitGroup>([&](int unit) { sums_.At(piece, unit) = dy[unit]; });
    });
  }

  __device__ __forceinline__ void Fetch() {
    if (!IsLast()) Unrolled<kFetched>([&](int piece) { FetchPiece(piece); });
  }

  __device__ __forceinline__ void Finish() {
    if (IsLast()) return Unrolled<kPieces>([&](int piece) { StoreFirstGradient(piece); });
    Unrolled<Sums::kOwnGroups>([&](int group) {
      Gradients total = {};
      Unrolled<kOwnRows>([&](int row) {
        const int piece = group * kOwnRows + row;
        if (this->Runs(piece)) FinishPiece(piece, total);
        if (piece + kFetched < kPieces) FetchPiece(piece + kFetched);
      });
      if (memory_.dbias != nullptr && phase_ == Base::kPhases - 1)
        AddToBias(group * kOwnRows, total);
    });
  }

 private:
  struct Fetched {
    typename Base::template Stored<__half> gates;
    Group<float> carried;
    Group<float> dstate;  // Of an LSTM's c, or of a GRU's h.
  };

  __device__ bool IsLast() const { return job_.turn == all_.steps * Base::kPhases; }

  // The tape is seldom in the cache, and the products leave time to bring it there.
  __device__ void PrefetchTape() const {
    const int row = job_.first_row + threadIdx.x % kWarpgroup;
    const int units = min(kUnits, all_.problem.padded - job_.first_unit);
    if (row >= min(job_.first_row + kRows, job_.step.running) || units <= 0) return;
    const int64_t place =
        int64_t{job_.step.first_token + row} * all_.problem.padded + job_.first_unit;
    constexpr int kUnitBytes = sizeof(Fetched::gates) / kUnitGroup;
    ptx::BulkPrefetch(static_cast<char*>(memory_.slots) + place * kUnitBytes, units * kUnitBytes);
    if (kSlots > 1) ptx::BulkPrefetch(memory_.carried + place, units * sizeof(float));
  }

  __device__ __forceinline__ void FetchPiece(int piece) {
    if (!this->Runs(piece)) return;
    Fetched& to = fetched_[piece % kFetched];
    to.gates.Load(memory_.slots, this->TokenPlace(piece) * kSlots);
    if (kSlots == 1) return;
    to.carried.Load(memory_.carried, this->TokenPlace(piece));
    to.dstate.Load(kLstm ? memory_.c : memory_.h, this->Place(piece));
  }

  // Only a GRU's h has a gradient beside the product, once its sequence has taken a turn.
  __device__ __forceinline__ void StoreFirstGradient(int piece) {
    if (!this->Runs(piece)) return;
    Group<float> dh = {};
    if (kGru) dh.Load(memory_.h, this->Place(piece));
    Unrolled<kUnitGroup>([&](int unit) { dh[unit] += sums_.At(piece, unit); });
    dh.Store(memory_.h, this->Place(piece));
  }

  __device__ __forceinline__ void FinishPiece(int piece, Gradients& total) {
    const Fetched& in = fetched_[piece % kFetched];
    typename Base::Between between = {};
    this->LoadBetween(piece, between);
    Group<float> dh = {}, dstate;
    if (kGru) dh = in.dstate;
    if (!kGru && this->RowOf(piece) >= started_) dh.Load(memory_.h, this->Place(piece));
    Gradients gradients;
    Group<float, kUnitGroup * kSends> sent;
    Unrolled<kUnitGroup>([&](int unit) {
      Slots gates;
      Unrolled<kSlots>([&](int slot) { gates[slot] = in.gates[unit * kSlots + slot]; });
      UnitState state = {dh[unit], kLstm ? in.dstate[unit] : 0, between.first[unit],
                         between.second[unit]};
      const Slots d = this->equations_.Retreat(
          phase_, sums_.At(piece, unit) + (phase_ == 0 ? state.h : 0),
          this->equations_.Differentiate(gates, kSlots == 1 ? 0 : in.carried[unit]), state);
      dstate[unit] = kLstm ? state.c : state.h;
      between.first[unit] = state.first, between.second[unit] = state.second;
      const auto sends = RecurrentGradients<Equations::kCell>(phase_, d);
      Unrolled<kSends>([&](int nth) { sent[OperandIndex(unit, kSends, nth)] = sends[nth]; });
      Unrolled<kSlots>([&](int slot) {
        total[unit * kSlots + slot] += gradients[unit * kSlots + slot] = d[slot];
      });
    });
    sent.template As<Operand>().Store(own_.operands,
                                      this->NextOperandRow(piece) + this->UnitOf(piece) * kSends);
    if (kSlots > 1) dstate.Store(kLstm ? memory_.c : memory_.h, this->Place(piece));
    if (phase_ < Base::kPhases - 1) return this->StoreBetween(piece, between);
    using Written = std::conditional_t<kSlots == 1, float, Operand>;
    gradients.template As<Written>().Store(memory_.slots, this->TokenPlace(piece) * kSlots);
  }

  // Sums over the warp's rows. Each exchange halves a lane's units, until it has one of the group.
  // The sum goes to a row that only this tile's turns add to, and they do so in order.
  __device__ __forceinline__ void AddToBias(int piece, Gradients& total) const {
    const int lane = threadIdx.x % kWarp;
    Unrolled<3>([&](int round) {
      const int units = 4 >> round, count = units * kSlots;
      const bool upper = (lane & units * 4) != 0;
      Unrolled<4 * kSlots>([&](int at) {
        if (at >= count) return;
        const float low = total[at], high = total[at + count];
        total[at] = (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, units * 4);
      });
    });
    const int first_row = this->RowOf(piece) - lane / 4;
    if (first_row >= job_.step.running || !this->HasUnits(piece)) return;
    const int row = job_.band * 4 + threadIdx.x / kWarp % 4;
    float* to = memory_.dbias +
                (int64_t{row} * all_.problem.padded + this->UnitOf(piece) + lane / 4) * kSlots;
    if constexpr (kSlots == 1) {
      atomicAdd(to, total[0]);
    } else {
      atomicAdd(reinterpret_cast<float4*>(to), {total[0], total[1], total[2], total[3]});
    }
  }

  Sums sums_;
  Fetched fetched_[kFetched];
  int started_;  // The sequences that have taken a turn.
};

}  // namespace rondo::cuda
