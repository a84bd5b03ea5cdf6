// What each pass reads and writes around its cell, for one thread's unit. Each kernel drives a
// pass through the same turn, of which only Step is on the path from one product to the next:
//
//   Fetch    copies what the turn needs from global memory to an Input
//   Prepare  makes a Work of that, whose `sums` the driver then adds the product to
//   Step     advances the state, and returns the unit's part of the next operand
//   Write    stores the turn's results to global memory
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/cells.cuh"
#include "kernels/cuda/recurrence.h"

namespace rondo::cuda {

// Stands for the token of a sequence that lacks the turn's step. Its state stays, and it sends
// zeros.
inline constexpr int kNoToken = -1;

struct alignas(8) StepRow {
  int first_token;
  int running;  // The sequences that have the step.
};

// Empty outside the window. `offsets` are as in PersistentArguments.
__device__ inline StepRow RowOfStep(int batch, int steps, const int32_t* offsets, int step) {
  if (step < 0 || step >= steps) return {};
  if (offsets == nullptr) return {step * batch, batch};
  return {offsets[step] - offsets[0], offsets[step + 1] - offsets[step]};
}

template <typename Element>
using GradientOf = std::conditional_t<sizeof(Element) == 4, float, __nv_bfloat16>;

// Gates lie within 1, and near it bf16 is too coarse for a long memory's gradients.
template <typename Element>
using TapedAs = std::conditional_t<sizeof(Element) == 4, float, __half>;

// For the product in a GRU's last slot. Beyond that range, its gate has no slope.
__device__ inline float WithinF16(float value) { return fminf(fmaxf(value, -65504), 65504); }

template <typename Equations, typename Element, Pass kPass>
class PassBase {
 public:
  static constexpr Problem kProblem{Equations::kCell, DType::kF32, kPass, 1};
  static constexpr int kSlots = SlotsOf(Equations::kCell);
  static constexpr int kPhases = kProblem.phases();
  using Slots = typename Equations::Slots;
  using Sums = Vector<float, kProblem.sums_per_unit()>;
  using Sends = Vector<float, kProblem.sends_per_unit()>;

  __device__ PassBase(const Equations& equations, const Recurrence& all, const Direction& memory,
                      int unit)
      : equations_(equations),
        memory_(memory),
        unit_(unit),
        hidden_(ptx::Kept(all.hidden)),
        padded_(ptx::Kept(all.problem.padded)) {}

  __device__ static int StepOf(int turn, int steps) {
    return StepOfTurn(kPass, kPhases, turn, steps);
  }

  // Padded units compute like the others, so that the tape holds numbers. They have no state or y.
  __device__ bool exists() const { return unit_ < padded_; }

  __device__ UnitState Load(int rank) const {
    if (!real()) return {};
    return {memory_.h[Real(rank)], Equations::kCell == Cell::kLstm ? memory_.c[Real(rank)] : 0};
  }

  __device__ void Store(int rank, const UnitState& state) const {
    if (!real()) return;
    memory_.h[Real(rank)] = state.h;
    if (Equations::kCell == Cell::kLstm) memory_.c[Real(rank)] = state.c;
  }

 protected:
  template <typename T>
  using Stored = Vector<std::conditional_t<kSlots == 1, float, T>, kSlots>;

  __device__ bool real() const { return unit_ < hidden_; }
  __device__ uint32_t Real(uint32_t row) const { return row * hidden_ + unit_; }
  __device__ uint32_t Padded(uint32_t row) const { return row * padded_ + unit_; }

  const Equations equations_;
  const Direction memory_;
  const int unit_, hidden_, padded_;
};

template <typename Equations, typename Element>
class ForwardPass : public PassBase<Equations, Element, Pass::kForward> {
  using Base = PassBase<Equations, Element, Pass::kForward>;
  using Base::memory_;
  using Slots = typename Base::Slots;
  using Stored = typename Base::template Stored<Element>;

 public:
  using Operand = Element;
  using Sends = typename Base::Sends;

  struct Input {
    Stored slots;
    int token;
  };
  struct Work {
    Slots sums;
    int token;
    UnitState before;
  };

  __device__ ForwardPass(const Equations& equations, const Recurrence& all, const Direction& memory,
                         int unit)
      : Base(equations, all, memory, unit),
        bias_(this->exists() ? reinterpret_cast<const Slots*>(memory.bias)[unit] : Slots{}) {}

  __device__ static Sends First(const UnitState& state) { return {state.h}; }

  __device__ void Fetch(int token, Input& to, const auto& copy) const {
    to.token = token;
    if (token != kNoToken)
      copy(&to.slots, static_cast<const Stored*>(memory_.slots) + this->Padded(token));
  }

  __device__ Work Prepare(int /*phase*/, const Input& input, const UnitState& state) const {
    return {input.slots.template As<float>() += bias_, input.token, state};
  }

  __device__ Sends Step(int phase, Work& work, UnitState& state) const {
    const float sent = this->equations_.Advance(phase, work.sums, state);
    if (work.token == kNoToken) state = work.before;
    return {work.token == kNoToken ? 0 : sent};
  }

  __device__ void Write(int phase, const Work& work, const UnitState& state) const {
    if (work.token == kNoToken) return;
    const bool last = phase == Base::kPhases - 1;
    if (last && this->real()) static_cast<Element*>(memory_.y)[this->Real(work.token)] = state.h;
    if (memory_.operands == nullptr) return;
    static_cast<GradientOf<Element>*>(
        memory_.operands)[this->Padded(work.token * Base::kPhases + phase)] =
        phase == 0 ? work.before.h : work.before.first * work.before.h;
    if (!last) return;
    const uint32_t at = this->Padded(work.token);
    using Taped = typename Base::template Stored<TapedAs<Element>>;
    Slots gates = work.sums;
    if constexpr (sizeof(Element) == 2 && IsGru(Equations::kCell)) gates[3] = WithinF16(gates[3]);
    static_cast<Taped*>(memory_.slots)[at] = gates.template As<typename Taped::Element>();
    if (Base::kSlots > 1) memory_.carried[at] = Equations::Carried(work.before);
  }

  __device__ void Finish(int /*rank*/) const {}

 private:
  const Slots bias_;
};

template <typename Equations, typename Element>
class BackwardPass : public PassBase<Equations, Element, Pass::kBackward> {
  using Base = PassBase<Equations, Element, Pass::kBackward>;
  using Base::memory_;
  using Slots = typename Base::Slots;
  using Stored = typename Base::template Stored<TapedAs<Element>>;

 public:
  using Operand = GradientOf<Element>;
  using Sends = typename Base::Sends;

  struct Input {
    Stored slots;
    float carried, dy;
    int token;
  };
  struct Work {
    One sums;
    int token;
    Slopes<Slots> slopes;
    Slots gradients;
  };

  using Base::Base;

  __device__ static Sends First(const UnitState& /*state*/) { return {}; }

  __device__ void Fetch(int token, Input& to, const auto& copy) const {
    to.token = token;
    if (token == kNoToken) return;
    copy(&to.slots, static_cast<const Stored*>(memory_.slots) + this->Padded(token));
    if (Base::kSlots > 1) copy(&to.carried, memory_.carried + this->Padded(token));
    if (this->real()) copy(&to.dy, memory_.dy + this->Real(token));
  }

  __device__ Work Prepare(int phase, const Input& input, const UnitState& state) const {
    const float dy = this->real() ? input.dy : 0;
    return {{input.token == kNoToken ? state.h
             : phase == 0            ? state.h + dy
                                     : 0},
            input.token,
            this->equations_.Differentiate(input.slots.template As<float>(), input.carried)};
  }

  __device__ Sends Step(int phase, Work& work, UnitState& state) const {
    const UnitState idle = {work.sums[0], state.c};
    work.gradients = this->equations_.Retreat(phase, work.sums[0], work.slopes, state);
    if (work.token == kNoToken) state = idle, work.gradients = {};
    return RecurrentGradients<Equations::kCell>(phase, work.gradients);
  }

  __device__ void Write(int phase, const Work& work, const UnitState& /*state*/) {
    using Written = typename Base::template Stored<Operand>;
    if (work.token == kNoToken || phase != Base::kPhases - 1) return;
    static_cast<Written*>(memory_.slots)[this->Padded(work.token)] =
        work.gradients.template As<typename Written::Element>();
    dbias_ += work.gradients;
  }

  // `rank` is any sequence that no other thread finishes for this unit.
  __device__ void Finish(int rank) const {
    if (memory_.dbias == nullptr || !this->exists()) return;
    reinterpret_cast<Slots*>(memory_.dbias)[this->Padded(rank)] += dbias_;
  }

 private:
  Slots dbias_ = {};
};

template <Pass kPass, typename Equations, typename Element>
using PassOf = std::conditional_t<kPass == Pass::kForward, ForwardPass<Equations, Element>,
                                  BackwardPass<Equations, Element>>;

// Calls `visit` with a value of the precision's type, and the pass as a constant. Backward is the
// same for both narrow precisions.
template <typename Visitor>
auto VisitKernel(const Problem& problem, const Visitor& visit) {
  constexpr std::integral_constant<Pass, Pass::kForward> kForward;
  constexpr std::integral_constant<Pass, Pass::kBackward> kBackward;
  const bool wide = problem.precision == DType::kF32;
  if (problem.pass == Pass::kBackward)
    return wide ? visit(float(), kBackward) : visit(__half(), kBackward);
  if (wide) return visit(float(), kForward);
  return problem.precision == DType::kF16 ? visit(__half(), kForward)
                                          : visit(__nv_bfloat16(), kForward);
}

}  // namespace rondo::cuda
