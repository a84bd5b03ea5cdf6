#include "engine/cpu/steps.h"

#include <chrono>
#include <map>

// These would add build time and no speed, or have vectors whose size is unknown until run time.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE)

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/cpu/steps.cc"
#include <hwy/foreach_target.h>
// foreach_target.h comes first.
#include <hwy/highway.h>

#include "engine/cpu/memory-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::engine::cpu::HWY_NAMESPACE {
namespace {

using graph::Reduction;
using graph::Scalar;
using graph::Type;
using Kind = Instruction::Kind;

// Sums are taken in blocks of this many terms, so that a long one stays accurate.
constexpr int64_t kBlockTerms = 64;
// In a routine's costs: what runs without a stop, and what runs between two looks at the clock.
constexpr int64_t kPieceCost = 1 << 21, kCostPerLook = 1 << 16, kCostOfCall = 64;

// Some consecutive units of a routine.
struct Piece {
  int64_t first = 0, end = 0;
};

Scalar ScalarAt(const void* values, Type type, int64_t index) {
  if (type == Type::kFloat) return {.real = static_cast<const float*>(values)[index]};
  return {.integer = static_cast<const int64_t*>(values)[index]};
}

void SetScalar(Scalar value, void* values, Type type, int64_t index) {
  if (type == Type::kFloat) {
    static_cast<float*>(values)[index] = static_cast<float>(value.real);
  } else {
    static_cast<int64_t*>(values)[index] = value.integer;
  }
}

template <int Rows>
class Runner {
 public:
  Runner(const Task& task, Cursor& cursor)
      : task_(task), cursor_(cursor), memory_(task, cursor.passes) {}

  // These two go on from the cursor, and return whether they have come to the end.
  bool Resume(const Routine& routine, size_t depth) {
    const auto* loop = std::get_if<LoopRoutine>(&routine.work);
    if (loop == nullptr) return ResumeUnits(routine);
    const int64_t count = loop->over_steps ? task_.launch.steps : loop->count;
    for (int64_t& pass = cursor_.passes[depth]; pass < count; ++pass) {
      size_t& at = cursor_.routines[depth + 1];
      for (; at < loop->body.size(); ++at) {
        if (!Resume(loop->body[at], depth + 1)) return false;
      }
      at = 0;
    }
    cursor_.passes[depth] = 0;
    return true;
  }

  HWY_INLINE bool ResumeUnits(const Routine& routine) {
    const int64_t cost = routine.unit_cost * Rows;
    const int64_t most = routine.units * cost <= kPieceCost
                             ? routine.units
                             : (kPieceCost / cost / routine.grain + 1) * routine.grain;
    while (cursor_.unit < routine.units) {
      if (cursor_.cost >= kCostPerLook) {
        cursor_.cost = 0;
        if (Turn::Clock::now() >= task_.turn_end) return false;
      }
      const Piece piece{cursor_.unit, std::min(cursor_.unit + most, routine.units)};
      if (const auto* map = std::get_if<MapRoutine>(&routine.work)) Run(*map, piece);
      if (const auto* product = std::get_if<ProductRoutine>(&routine.work)) Run(*product, piece);
      if (const auto* reduce = std::get_if<ReduceRoutine>(&routine.work)) Run(*reduce, piece);
      cursor_.cost += kCostOfCall + (piece.end - piece.first) * cost;
      cursor_.unit = piece.end;
    }
    cursor_.unit = 0;
    return true;
  }

  void Run(const MapRoutine& map, Piece piece) {
    if (Rows > 1 && !map.touches_scratch) {
      Task one = task_;
      for (one.count = 1; one.first < task_.first + task_.count; ++one.first)
        Runner<1>(one, cursor_).Run(map, piece);
      return;
    }
    if (piece.end - piece.first == map.size && map.code.size() == 2 &&
        map.code[0].kind == Kind::kLoad && map.code[0].type == Type::kFloat &&
        memory_.template Copy<float>(map.code[0].walk, map.code[1].walk)) {
      return;
    }
    for (int64_t first = piece.first; first < piece.end; first += kElements) {
      const int64_t count = std::min(kElements, piece.end - first);
      const void** value = task_.values;
      for (const Operation& operation : map.code) {
        *value++ = operation.type == Type::kFloat ? Execute<float>(map, operation, first, count)
                                                  : Execute<int64_t>(map, operation, first, count);
      }
    }
  }

 private:
  static constexpr int64_t kElements = kRegisterValues / Rows;

  template <typename T>
  T* Register(int64_t index) const {
    return reinterpret_cast<T*>(task_.registers + index * kRegisterWords);
  }

  template <typename T>
  HWY_INLINE const void* Execute(const MapRoutine& map, const Operation& operation, int64_t first,
                                 int64_t count) {
    T* out = Register<T>(operation.target);
    const auto operand = [&](int index) { return task_.values[operation.operands[index]]; };
    switch (operation.kind) {
      case Kind::kNumber:
        if (first > cursor_.unit) return out;
        SetScalar(operation.number, out, operation.type, 0);
        Memory<Rows>::Fill(out[0], out, count * Rows);
        return out;
      case Kind::kLoad:
        return Load(operation.walk, first, count, out, 0, operation.in_place);
      case Kind::kGather:
        Gather(operation, first, count, static_cast<const int64_t*>(operand(0)), out);
        return out;
      case Kind::kStore:
        if (memory_.template InPlace<T>(operation.walk, first, count) != operand(0)) {
          memory_.Store(static_cast<const T*>(operand(0)), operation.walk, first, count);
        }
        return nullptr;
      case Kind::kApply:
        break;
    }
    if (operation.in_place) {
      if (T* stored = memory_.template InPlace<T>(map.code[operation.store].walk, first, count))
        out = stored;
    }
    if (std::same_as<T, float> && operation.operand_type == Type::kFloat) {
      const auto floats = [&](int index) { return static_cast<const float*>(operand(index)); };
      ApplyToFloats(operation.op, count * Rows, reinterpret_cast<float*>(out), floats(0), floats(1),
                    floats(2));
    } else {
      ApplyToScalars(operation, count * Rows, out);
    }
    return out;
  }

  template <typename T>
  HWY_INLINE const T* Load(const Walk& walk, int64_t first, int64_t count, T* to, int64_t shift,
                           bool in_place = true) const {
    if (const T* own = in_place ? memory_.template InPlace<T>(walk, first, count, shift) : nullptr)
      return own;
    memory_.Load(walk, first, count, to, shift);
    return to;
  }

  HWY_NOINLINE void ApplyToScalars(const Operation& operation, int64_t count, void* out) const {
    for (int64_t at = 0; at < count; ++at) {
      std::array<Scalar, 3> operands{};
      for (int index = 0; index < Arity(operation.op); ++index) {
        const bool truth = operation.op == Op::kSelect && index == 0;
        operands[index] = ScalarAt(task_.values[operation.operands[index]],
                                   truth ? Type::kFloat : operation.operand_type, at);
      }
      const std::optional<Scalar> value =
          Apply(operation.op, operation.operand_type, operands[0], operands[1], operands[2]);
      if (!value) task_.launch.faults[memory_.RowAt(at % Rows)] = operation.fault;
      SetScalar(value.value_or(Scalar{}), out, operation.type, at);
    }
  }

  static int64_t OffsetAt(const Walk& walk, int64_t index) {
    return walk.starts[index / walk.run] + index % walk.run * walk.stride;
  }

  template <typename T>
  HWY_NOINLINE void Gather(const Operation& gather, int64_t first, int64_t count,
                           const int64_t* indices, T* to) const {
    const int64_t spacing = Memory<Rows>::Spacing(gather.walk);
    std::array<const T*, Rows> tables;
    for (int lane = 0; lane < Rows; ++lane)
      tables[lane] = memory_.template Begin<T>(gather.walk, lane);
    for (int64_t at = 0; at < count; ++at) {
      const int64_t offset = OffsetAt(gather.walk, first + at);
      for (const T* table : tables)
        *to++ = table[(offset + *indices++ * gather.entry_stride) * spacing];
    }
  }

  void Run(const ProductRoutine& product, Piece piece) {
    const int64_t width = product.parts[0].groups * product.parts[0].outputs * Rows,
                  size = (piece.end - piece.first) * width;
    ProductMemory memory{.out = memory_.template Begin<float>(product.out) + piece.first * width,
                         .first_place = piece.first,
                         .places = piece.end - piece.first};
    for (const PartialProduct& part : product.parts) {
      for (size_t index = 0; index < part.operands.size(); ++index) {
        memory.operands[index] = memory_.template Begin<float>(part.operands[index]);
      }
      Rows == 1 ? MultiplyRow(part, memory) : MultiplyTile(part, memory);
    }
    if (product.activation == Op::kCopy) return;
    float* parameter = Register<float>(0);
    if (Arity(product.activation) > 1)
      Memory<Rows>::Fill(product.parameter, parameter, std::min(size, kRegisterValues));
    for (int64_t first = 0; first < size; first += kRegisterValues) {
      ApplyToFloats(product.activation, std::min(kRegisterValues, size - first), memory.out + first,
                    memory.out + first, parameter);
    }
  }

  void Run(const ReduceRoutine& reduce, Piece piece) {
    if (reduce.out.type == Type::kInteger) return ReduceScalars(reduce, piece);
    float* out = memory_.template Begin<float>(reduce.out);
    for (int64_t first = piece.first; !reduce.walks_terms && first < piece.end;
         first += kElements) {
      ReduceOutputs(reduce, first, std::min(kElements, piece.end - first), out + first * Rows);
    }
    for (int64_t index = piece.first; reduce.walks_terms && index < piece.end; ++index) {
      ReduceTerms(reduce, index, out + index * Rows);
    }
  }

  // Starts or continues `totals` with some walked elements, at one place of the looped axis.
  void Accumulate(const ReduceRoutine& reduce, int64_t looped, int64_t first, int64_t count,
                  bool starts, float* totals) const {
    const auto load = [&](size_t index) HWY_ATTR {
      return Load(reduce.operands[index], first, count, Register<float>(index),
                  reduce.looped[index][looped]);
    };
    if (reduce.reduction != Reduction::kDot) {
      ApplyToFloats(starts ? Op::kCopy : OpOf(reduce.reduction), count * Rows, totals, load(0),
                    totals);
    } else if (starts) {
      ApplyToFloats(Op::kMul, count * Rows, totals, load(0), load(1));
    } else {
      AddProducts(count * Rows, totals, load(0), load(1));
    }
  }

  void ReduceOutputs(const ReduceRoutine& reduce, int64_t first, int64_t count, float* out) const {
    for (int64_t block = 0; block < reduce.terms; block += kBlockTerms) {
      float* totals = block == 0 ? out : Register<float>(2);
      for (int64_t term = block; term < std::min(block + kBlockTerms, reduce.terms); ++term) {
        Accumulate(reduce, term, first, count, term == block, totals);
      }
      if (block > 0) ApplyToFloats(OpOf(reduce.reduction), count * Rows, out, out, totals);
    }
  }

  void ReduceTerms(const ReduceRoutine& reduce, int64_t index, float* out) const {
    float* totals = Register<float>(2);
    for (int64_t first = 0; first < reduce.terms; first += kElements) {
      Accumulate(reduce, index, first, std::min(kElements, reduce.terms - first), first == 0,
                 totals);
    }
    for (int64_t count = std::min(kElements, reduce.terms); count > 1; count -= count / 2) {
      ApplyToFloats(OpOf(reduce.reduction), count / 2 * Rows, totals, totals,
                    totals + (count - count / 2) * Rows);
    }
    std::copy_n(totals, Rows, out);
  }

  // For integers, and for the places of extremes.
  HWY_NOINLINE void ReduceScalars(const ReduceRoutine& reduce, Piece piece) const {
    const Type type = reduce.operands[0].type;
    const auto apply = [&](Op op, Scalar a, Scalar b) {
      return Apply(op, type, a, b).value_or(Scalar{});
    };
    auto* out = memory_.template Begin<int64_t>(reduce.out);
    for (int64_t at = piece.first * Rows; at < piece.end * Rows; ++at) {
      const auto read = [&](size_t index, int64_t term) HWY_ATTR {
        const Walk& walk = reduce.operands[index];
        const int64_t offset = reduce.looped[index][reduce.walks_terms ? at / Rows : term] +
                               OffsetAt(walk, reduce.walks_terms ? term : at / Rows);
        const void* first = type == Type::kFloat
                                ? static_cast<void*>(memory_.template Begin<float>(walk, at % Rows))
                                : memory_.template Begin<int64_t>(walk, at % Rows);
        return ScalarAt(first, type, offset * Memory<Rows>::Spacing(walk));
      };
      Scalar total{};
      out[at] = 0;
      for (int64_t term = 0; term < reduce.terms; ++term) {
        Scalar value = read(0, term);
        if (reduce.reduction == Reduction::kDot) value = apply(Op::kMul, value, read(1, term));
        const bool most = reduce.reduction == Reduction::kArgMax;
        if (!most && reduce.reduction != Reduction::kArgMin) {
          total = term == 0 ? value : apply(OpOf(reduce.reduction), total, value);
          out[at] = total.integer;
        } else if (term == 0 ||
                   apply(Op::kLess, most ? total : value, most ? value : total).real != 0) {
          total = value;
          out[at] = term;
        }
      }
    }
  }

  const Task& task_;
  Cursor& cursor_;
  Memory<Rows> memory_;
};

template <int Rows>
bool RunSteps(const Task& task, Cursor& cursor) {
  using Clock = std::chrono::steady_clock;
  Runner<Rows> runner(task, cursor);
  for (size_t& index = cursor.routines[0]; index < task.routines.steps.size(); ++index) {
    const Clock::time_point began = task.seconds ? Clock::now() : Clock::time_point();
    const bool done = runner.Resume(task.routines.steps[index], 0);
    if (task.seconds)
      task.seconds[index] += std::chrono::duration<double>(Clock::now() - began).count();
    if (!done) return false;
  }
  cursor.routines[0] = 0;
  return true;
}

}  // namespace

StepKernels Describe() { return {kTileRows, RunSteps<1>, RunSteps<kTileRows>}; }

}  // namespace rondo::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo::engine::cpu {

StepKernels StepKernelsFor(int64_t width) {
  std::map<int64_t, StepKernels> found;  // Highway's better targets have the lower bits.
#define RONDO_ADD(target, space) \
  if ((hwy::SupportedTargets() & (target)) != 0) found.emplace(target, space::Describe());
  HWY_VISIT_TARGETS(RONDO_ADD)
#undef RONDO_ADD
  while (found.size() > 1 && found.begin()->second.width > width) found.erase(found.begin());
  return found.begin()->second;
}

}  // namespace rondo::engine::cpu
#endif
