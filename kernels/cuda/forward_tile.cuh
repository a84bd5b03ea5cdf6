// The forward pass of one tile. The tiled kernel drives either pass through these:
//
//   Begin     starts the sums with all that needs no earlier turn; it has some shared memory
//   Separate  comes between the input product and the recurrent one, where the pass asks for it
//   Fetch     loads the state, while the recurrent product runs
//   Finish    applies the cell, and stores its results and the next operand
#pragma once

#include "kernels/cuda/tile_sums.cuh"

namespace rondo::cuda {

template <typename Equations, typename Element, int kRows, int kUnits>
class ForwardTile
    : public TileBase<Equations, Pass::kForward,
                      TileSums<float, kRows, kUnits, Gates(Equations::kCell), kUnitGroup>> {
  static constexpr int kGates = Gates(Equations::kCell);
  static constexpr bool kBytes = sizeof(Element) == 1;
  using Sums = TileSums<float, kRows, kUnits, kGates, kUnitGroup>;
  using Base = TileBase<Equations, Pass::kForward, Sums>;
  using Base::all_, Base::job_, Base::memory_, Base::own_, Base::phase_;
  using Base::kGru, Base::kLstm, Base::kSlots;
  using Slots = typename Equations::Slots;
  static constexpr int kPieces = Sums::kPieces, kOwnRows = Sums::kOwnRows;
  static constexpr int kCandidate = 2;  // A GRU's gate n.
  // Until these sums have been scaled, no registers are left for the state.
  static constexpr bool kFetchesLate = kBytes && kRows > kProductRows;

 public:
  using Operand = Element;
  using Products =
      TileSums<std::conditional_t<kBytes, int, float>, kRows, kUnits, kGates, kUnitGroup>;
  static constexpr bool kSeparates = kGru || kBytes;
  using Base::Base;

  __device__ Products& products() {
    if constexpr (kBytes)
      return integers_;
    else
      return sums_;
  }

  __device__ __forceinline__ void Begin(ptx::Shared memory) {
    next_ = StepRowOfTurn<Pass::kForward, Base::kPhases>(all_, job_.turn + 1);
    if constexpr (kBytes) {
      ForSums([&](int piece, int unit, int gate) { integers_.At(piece, unit, gate) = 0; });
      LoadScales(memory);
    } else {
      Unrolled<Sums::kOwnRuns>([&](int group) { BeginWithBias(group * kOwnRows); });
      if (all_.tiling.input_slices == 0) Unrolled<kPieces>([&](int piece) { AddInput(piece); });
    }
  }

  // Bytes have a scale for each product, so the first one's sums wait in f16.
  __device__ __forceinline__ void Separate() {
    if constexpr (kBytes) {
      const float factor = ptx::Reciprocal(ParkedUnit());
      ForSums([&](int piece, int unit, int gate) {
        if (unit % 2 == 0) return;
        int &even = integers_.At(piece, unit - 1, gate), &odd = integers_.At(piece, unit, gate);
        parked_[piece][unit / 2][gate] = __floats2half2_rn(even * factor, odd * factor);
        even = odd = 0;
      });
    } else {
      // Unless every sum is computed anew here, ptxas moves them about and waits for each product.
      ForSums([&](int piece, int unit, int gate) {
        float &sum = sums_.At(piece, unit, gate), &apart = apart_[piece][unit];
        const float next = gate == kCandidate ? apart : sum;
        if (gate == kCandidate) apart = __fadd_rn(sum, 0);
        sum = __fadd_rn(next, 0);
      });
    }
  }

  __device__ __forceinline__ void Fetch() {
    if constexpr (kBytes) FetchPeaks();
    if constexpr (!kFetchesLate) FetchStates();
  }

  __device__ __forceinline__ void Finish() {
    if constexpr (kBytes) {
      FindFactors();
      Unrolled<Sums::kOwnRuns>([&](int run) { Scale(run * kOwnRows); });
    }
    if constexpr (kFetchesLate) FetchStates();
    Unrolled<kPieces>([&](int piece) {
      if (this->Runs(piece)) FinishPiece(piece);
    });
  }

 private:
  template <typename Visitor>
  __device__ __forceinline__ static void ForSums(const Visitor& visit) {
    Unrolled<kPieces * kUnitGroup * kGates>(
        [&](int at) { visit(at / kGates / kUnitGroup, at / kGates % kUnitGroup, at % kGates); });
  }

  __device__ Slots SlotsAt(const float* values, int unit) const {
    return reinterpret_cast<const Slots*>(values)[unit];
  }

  __device__ __forceinline__ void BeginWithBias(int first_piece) {
    const int first = min(this->UnitOf(first_piece), all_.problem.padded - kUnitGroup);
    Unrolled<kUnitGroup>([&](int unit) {
      const Slots bias = SlotsAt(memory_.bias, first + unit);
      Unrolled<kOwnRows>([&](int row) {
        Unrolled<kGates>([&](int gate) { sums_.At(first_piece + row, unit, gate) = bias[gate]; });
        if constexpr (kGru) apart_[first_piece + row][unit] = bias[3];
      });
    });
  }

  __device__ __forceinline__ void AddInput(int piece) {
    typename Base::template Stored<Element> slots = {};
    if (this->Runs(piece)) slots.Load(memory_.slots, this->TokenPlace(piece) * kSlots);
    Unrolled<kUnitGroup>([&](int unit) {
      Unrolled<kGates>(
          [&](int gate) { sums_.At(piece, unit, gate) += float(slots[unit * kSlots + gate]); });
    });
  }

  // What one stands for in a parked sum, so that the largest fits.
  __device__ float ParkedUnit() const { return all_.inputs * (kTopLevel * kTopLevel / 32768); }

  // What turns a unit's two sums into its slots.
  struct Scales {
    Slots bias, input, recurrent;
  };
  static_assert(kUnits * sizeof(Scales) <= Tiling::kScalesBytes);

  // A quad's lanes read neighbours, and so different banks.
  __device__ Scales& ScalesOf(int unit) const {
    const int place =
        unit / kQuadUnits * kQuadUnits + unit % kUnitGroup * 4 + unit / kUnitGroup % 4;
    return ptx::At<Scales>(scales_ + place * sizeof(Scales));
  }

  __device__ int RunningRow(int own) const { return min(this->RowOf(own), job_.step.running - 1); }

  __device__ __forceinline__ void LoadScales(ptx::Shared memory) {
    scales_ = memory;
    Unrolled<kOwnRows>(
        [&](int own) { factors_[own].x = own_.x_peaks[job_.step.first_token + RunningRow(own)]; });
    if (const int own = threadIdx.x % kWarpgroup; own < kUnits) {
      const int unit = min(job_.first_unit + own, all_.problem.padded - 1);
      ScalesOf(own) = {SlotsAt(memory_.bias, unit), SlotsAt(own_.input_peaks, unit),
                       SlotsAt(own_.recurrent_peaks, unit)};
    }
  }

  __device__ __forceinline__ void FetchPeaks() {
    const int earlier = max(job_.turn - Base::kPhases, 0);
    const int first = StepRowOfTurn<Pass::kForward, Base::kPhases>(all_, earlier).first_token;
    Unrolled<kOwnRows>([&](int own) {
      peaks_[own].now = own_.h_peaks[job_.step.first_token + RunningRow(own)];
      if (kGru) peaks_[own].earlier = own_.h_peaks[first + RunningRow(own)];
    });
  }

  // A GRU's new state is within the larger of one and the old state. Any other is within one.
  __device__ __forceinline__ void FindFactors() {
    constexpr float kSquare = 1 / (kTopLevel * kTopLevel);
    const auto at_least_one = [](float peak) { return peak < 1 ? 1 : peak; };
    Unrolled<kOwnRows>([&](int own) {
      const float peak = at_least_one(peaks_[own].now);
      const float bound = kGru ? at_least_one(peaks_[own].earlier) : job_.turn == 0 ? peak : 1;
      const float next_bound = !kGru ? 1 : phase_ == Base::kPhases - 1 ? peak : bound;
      // A byte cannot hold a NaN, so the peak passes it on.
      factors_[own] = {factors_[own].x * (ParkedUnit() * kSquare), fmaf(0, peak, bound * kSquare),
                       kGru ? kTopLevel * ptx::Reciprocal(next_bound) : kTopLevel};
    });
  }

  __device__ __forceinline__ void Scale(int first_piece) {
    Unrolled<kUnitGroup>([&](int unit) {
      const Scales scales = ScalesOf(this->UnitOf(first_piece) - job_.first_unit + unit);
      const Slots &bias = scales.bias, &input = scales.input, &recurrent = scales.recurrent;
      Unrolled<kOwnRows * kGates>([&](int at) {
        const int row = at / kGates, gate = at % kGates, piece = first_piece + row;
        const __half2 pair = parked_[piece][unit / 2][gate];
        const float parked = unit % 2 == 0 ? __low2float(pair) : __high2float(pair);
        const float of_x = fmaf(parked * factors_[row].x, input[gate], bias[gate]);
        const float of_h = integers_.At(piece, unit, gate) * factors_[row].h;
        if (kGru && gate == kCandidate) {
          apart_[piece][unit] = of_x;
          sums_.At(piece, unit, gate) = fmaf(of_h, recurrent[kSlots - 1], bias[kSlots - 1]);
        } else {
          sums_.At(piece, unit, gate) = fmaf(of_h, recurrent[gate], of_x);
        }
      });
    });
  }

  __device__ __forceinline__ void FetchStates() {
    Unrolled<kSlots == 1 ? 0 : kPieces>([&](int piece) {
      if (this->Runs(piece))
        carried_[piece].Load(kLstm ? memory_.c : memory_.h, this->Place(piece));
    });
  }

  __device__ __forceinline__ Slots SlotsOfUnit(int piece, int unit) {
    Slots slots;
    Unrolled<kGates>([&](int gate) { slots[gate] = sums_.At(piece, unit, gate); });
    if constexpr (kGru) slots[3] = slots[kCandidate], slots[kCandidate] = apart_[piece][unit];
    return slots;
  }

  __device__ __forceinline__ void FinishPiece(int piece) {
    typename Base::Between between = {};
    this->LoadBetween(piece, between);
    Group<float> sent, c;
    Group<float, kUnitGroup * kSlots> gates;
    Unrolled<kUnitGroup>([&](int unit) {
      const float carried = kSlots == 1 ? 0 : carried_[piece][unit];
      UnitState state = {carried, carried, between.first[unit], between.second[unit]};
      Slots slots = SlotsOfUnit(piece, unit);
      sent[unit] = this->equations_.Advance(phase_, slots, state);
      c[unit] = state.c, between.first[unit] = state.first, between.second[unit] = state.second;
      if constexpr (kGru) slots[3] = WithinF16(slots[3]);
      Unrolled<kSlots>([&](int slot) { gates[unit * kSlots + slot] = slots[slot]; });
    });
    const bool goes_on = this->RowOf(piece) < next_.running;
    if (goes_on) Send(piece, sent);
    if (phase_ < Base::kPhases - 1) return this->StoreBetween(piece, between);
    if (kLstm) c.Store(memory_.c, this->Place(piece));
    if (kGru || !goes_on) sent.Store(memory_.h, this->Place(piece));
    using Output = std::conditional_t<kBytes, __nv_bfloat16, Element>;
    sent.template As<Output>().Store(memory_.y, this->TokenPlace(piece));
    if (kBytes || memory_.operands == nullptr) return;
    using Taped = std::conditional_t<kSlots == 1, float, __half>;
    gates.template As<Taped>().Store(memory_.slots, this->TokenPlace(piece) * kSlots);
    if (kSlots > 1) carried_[piece].Store(memory_.carried, this->TokenPlace(piece));
  }

  // Writes the next turn's operand, and the tape's copy of it.
  __device__ __forceinline__ void Send(int piece, const Group<float>& sent) const {
    const int64_t place = this->NextOperandRow(piece) + this->UnitOf(piece);
    const int next_phase = (phase_ + 1) % Base::kPhases;
    if constexpr (kBytes) {
      Quantized(sent, factors_[piece % kOwnRows].sent).Store(own_.operands, place);
      auto* peaks = reinterpret_cast<int*>(own_.h_peaks) + next_.first_token;
      if (const int peak = PeakBits(sent); peak > __float_as_int(1) && next_phase == 0)
        atomicMax(peaks + this->RowOf(piece), peak);
    } else {
      sent.template As<Element>().Store(own_.operands, place);
      if (memory_.operands == nullptr) return;
      const int first_row = next_.first_token * Base::kPhases + next_phase;
      sent.template As<__nv_bfloat16>().Store(memory_.operands,
                                              this->Place(piece, first_row, Base::kPhases));
    }
  }

  Sums sums_;
  // A GRU's candidate gate has two products. Its input product waits here, and before that the bias
  // of its recurrent one.
  Group<float> apart_[kPieces];
  Group<float> carried_[kPieces];
  StepRow next_;

  // For bytes. A row's factors turn both its sums into values, and its new state into bytes.
  Products integers_;
  __half2 parked_[kPieces][kUnitGroup / 2][kGates];
  struct {
    float x, h, sent;
  } factors_[kOwnRows];
  struct {
    float now, earlier;
  } peaks_[kOwnRows];
  ptx::Shared scales_;
};

}  // namespace rondo::cuda
