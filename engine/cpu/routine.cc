#include "engine/cpu/routine.h"

#include <algorithm>
#include <set>
#include <utility>

#include "engine/arena.h"
#include "kernels/cpu/panels.h"

namespace rondo::engine::cpu {
namespace {

using graph::Layout;
using Kind = Instruction::Kind;

constexpr int64_t kMostTileBytes = 8 << 20;
constexpr int64_t kShortestRun = 4;  // Shorter ones are listed element by element.
constexpr int64_t kMostDepth = 1024;
constexpr int64_t kReduceRegisters = 4;

std::vector<int32_t> TableOf(const Layout& layout) {
  const std::vector<int64_t> offsets = layout.Offsets();
  return {offsets.begin(), offsets.end()};
}

// Roughly the nanoseconds that walking an axis once takes, besides the arithmetic.
double WalkingCost(const Layout& axis) {
  constexpr double kCall = 12, kRun = 4;
  const auto size = static_cast<double>(axis.size());
  if (axis.contiguous()) return kCall;
  const Layout::Mode inner = axis.modes().back();
  const double runs = inner.size < kShortestRun ? 0 : size / static_cast<double>(inner.size);
  const bool whole_vectors = runs > 0 && (inner.stride == 0 || inner.stride == 1);
  return kCall + kRun * runs + size * (whole_vectors ? 0.1 : 0.5);
}

PackedWeights Pack(const graph::Product& product, int64_t first, int64_t depth, int64_t width) {
  const int64_t panels = DivideUp(product.outputs, width);
  const int64_t size = product.groups * panels * (depth + 1) * width;
  // By way of operator new, which a Meter can refuse.
  const auto allocate = [](void* /*context*/, size_t bytes) { return operator new(bytes); };
  const auto release = [](void* /*context*/, void* block) { operator delete(block); };
  PackedWeights packed{width, panels,
                       hwy::AllocateAligned<float>(size, allocate, release, nullptr)};
  if (!packed.values) throw std::bad_alloc();
  std::fill_n(packed.values.get(), size, 0.0F);
  for (int64_t row = 0; row < product.groups * product.outputs; ++row) {
    const int64_t output = row % product.outputs;
    const int64_t panel = row / product.outputs * panels + output / width;
    float* column = packed.values.get() + panel * (depth + 1) * width + output % width;
    if (first == 0) column[0] = product.bias[row];
    for (int64_t at = 0; at < depth; ++at) {
      column[(at + 1) * width] = (*product.weights)[row * product.depth() + first + at];
    }
  }
  return packed;
}

// An operation on integers, or a gather, takes about as long as this many on floats.
constexpr int64_t kScalarCost = 32;

Routine WithUnits(MapRoutine map) {
  int64_t cost = 1;
  for (const Operation& at : map.code) {
    const bool on_floats = at.type == graph::Type::kFloat && at.operand_type == at.type;
    cost += on_floats && at.kind != Kind::kGather ? 1 : kScalarCost;
  }
  const int64_t size = map.size;
  return {std::move(map), size, kRegisterValues, cost};
}

Routine WithUnits(ReduceRoutine reduce) {
  const bool scalars = reduce.out.type == graph::Type::kInteger;
  const int64_t size = reduce.size, grain = scalars || reduce.walks_terms ? 1 : 64,
                cost = 1 + reduce.terms * (scalars ? kScalarCost : 1);
  return {std::move(reduce), size, grain, cost};
}

Routine WithUnits(ProductRoutine product) {
  constexpr int64_t kMultiplyAddsPerOperation = 8, kPlacesInBlock = 6;
  int64_t places = 0, work = 0;
  for (const PartialProduct& part : product.parts) {
    places = part.places;
    work += part.groups * part.outputs * part.depth;
  }
  return {std::move(product), places, kPlacesInBlock, 1 + work / kMultiplyAddsPerOperation};
}

Routine WithUnits(LoopRoutine loop) { return {std::move(loop)}; }

class Maker {
 public:
  Maker(const Plan& plan, int64_t width, bool may_tile) : plan_(plan), width_(width) {
    Lives lives(plan);
    lives.NoteInTurn(plan.steps);
    arena_ = LayOut(plan, lives.all());
    routines_.scratch_words = arena_.words;
    routines_.registers = kReduceRegisters;
    routines_.tiles = may_tile && arena_.words * width * 4 <= kMostTileBytes;
  }

  Routines Make() && {
    for (const Storage& storage : plan_.storages) {
      if (storage.kind == Storage::Kind::kConstant) routines_.weight_bytes += 4 * storage.words();
    }
    routines_.steps = Make(plan_.steps);
    return std::move(routines_);
  }

 private:
  std::vector<Routine> Make(const std::vector<Step>& steps) {
    std::vector<Routine> routines(steps.size());
    for (size_t at = 0; at < steps.size(); ++at) {
      std::visit([&](const auto& work) { routines[at] = WithUnits(Make(work)); }, steps[at].work);
    }
    return routines;
  }

  Base BaseOf(const Access& access) const {
    const Storage& storage = plan_.storages[access.storage];
    Base base{storage.kind,  storage.type,    storage.port, nullptr,
              access.offset, access.per_pass, storage.moves};
    if (storage.kind == Storage::Kind::kScratch) base.place = arena_.offsets.at(access.storage);
    if (storage.kind != Storage::Kind::kConstant) return base;
    base.constant = storage.type == graph::Type::kFloat
                        ? static_cast<const void*>(storage.values->floats.data())
                        : storage.values->integers.data();
    return base;
  }

  Walk WalkOf(const Access& access, const Layout& axis) const {
    if (axis.size() == 1) return {BaseOf(access), {0}, 1, 1};
    const Layout::Mode inner = axis.modes().back();
    if (inner.size < kShortestRun && inner.size < axis.size())
      return {BaseOf(access), TableOf(axis)};
    Layout outer;
    for (const Layout::Mode& mode : axis.modes().first(axis.modes().size() - 1)) outer.Append(mode);
    return {BaseOf(access), TableOf(outer), inner.size, inner.stride};
  }

  MapRoutine Make(const MapStep& map) {
    MapRoutine routine{map.size};
    std::set<int32_t> loaded, stored;
    for (const Instruction& at : map.code) {
      if (at.has_access()) (at.kind == Kind::kStore ? stored : loaded).insert(at.access.storage);
    }
    for (const Instruction& at : map.code) {
      Operation own{at.kind, at.op, at.type, at.type, at.operands};
      own.number = at.number;
      own.fault = at.fault;
      if (at.kind == Kind::kApply) own.operand_type = map.code[at.operands[Arity(at.op) - 1]].type;
      if (at.has_access()) {
        own.walk = WalkOf(at.access, at.access.axes.back());
        routines_.weight_bytes += 4 * std::ssize(own.walk.starts);
        routine.touches_scratch |= own.walk.kind == Storage::Kind::kScratch;
      }
      if (at.kind == Kind::kGather) own.entry_stride = at.access.axes[0].At(1);
      if (at.kind == Kind::kLoad) own.in_place = !stored.contains(at.access.storage);
      if (at.kind == Kind::kStore && map.code[at.operands[0]].kind == Kind::kApply &&
          !loaded.contains(at.access.storage)) {
        routine.code[at.operands[0]].in_place = true;
        routine.code[at.operands[0]].store = static_cast<int32_t>(routine.code.size());
      }
      routine.code.push_back(std::move(own));
    }
    AssignRegisters(map, routine);
    return routine;
  }

  // Numbers keep theirs from one part of the elements to the next.
  void AssignRegisters(const MapStep& map, MapRoutine& routine) {
    std::vector<size_t> last_use(map.code.size());
    for (size_t at = 0; at < map.code.size(); ++at) {
      last_use[at] = at;
      for (int operand = 0; operand < map.code[at].operand_count(); ++operand) {
        last_use[map.code[at].operands[operand]] = at;
      }
    }
    std::vector<size_t> busy_until;
    for (size_t at = 0; at < map.code.size(); ++at) {
      if (map.code[at].kind == Kind::kStore) continue;
      const bool number = map.code[at].kind == Kind::kNumber;
      auto free = std::ranges::find_if(busy_until, [&](size_t until) { return until < at; });
      if (number || free == busy_until.end()) free = busy_until.insert(busy_until.end(), 0);
      *free = number ? map.code.size() : last_use[at];
      routine.code[at].target = static_cast<int32_t>(free - busy_until.begin());
    }
    routines_.registers = std::max(routines_.registers, std::ssize(busy_until));
    routines_.most_operations = std::max(routines_.most_operations, std::ssize(map.code));
  }

  ReduceRoutine Make(const ReduceStep& step) {
    const std::vector<Layout>& axes = step.operands[0].axes;
    ReduceRoutine routine{step.reduction, axes[0].size(), axes[1].size()};
    constexpr double kFolding = 40;
    double by_outputs = 0, by_terms = kFolding * static_cast<double>(routine.size);
    for (const Access& operand : step.operands) {
      by_outputs += WalkingCost(operand.axes[0]) * static_cast<double>(routine.terms);
      by_terms += WalkingCost(operand.axes[1]) * static_cast<double>(routine.size);
    }
    routine.walks_terms = by_terms < by_outputs;
    for (const Access& operand : step.operands) {
      routine.operands.push_back(WalkOf(operand, operand.axes[routine.walks_terms ? 1 : 0]));
      routine.looped.push_back(operand.axes[routine.walks_terms ? 0 : 1].Offsets());
      routines_.weight_bytes +=
          4 * std::ssize(routine.operands.back().starts) + 8 * std::ssize(routine.looped.back());
    }
    routine.out = BaseOf(step.out);
    return routine;
  }

  ProductRoutine Make(const ProductStep& step) {
    const graph::Product& product = step.product;
    ProductRoutine routine{{}, product.activation, product.parameter, BaseOf(step.out)};
    for (int64_t first = 0; first < product.depth(); first += kMostDepth) {
      routine.parts.push_back(MakePart(step, first, std::min(kMostDepth, product.depth() - first)));
    }
    return routine;
  }

  PartialProduct MakePart(const ProductStep& step, int64_t first, int64_t depth) {
    const graph::Product& product = step.product;
    PartialProduct part{product.groups, product.places, product.outputs, depth, first > 0};
    int64_t before = 0;  // The depth of the operands so far.
    for (const Access& operand : step.operands) {
      PartialProduct::Operand own{BaseOf(operand), TableOf(operand.axes[0]),
                                  TableOf(operand.axes[1])};
      const int64_t end = std::min(first + depth - before, operand.axes[2].size());
      for (int64_t at = std::max<int64_t>(first - before, 0); at < end; ++at) {
        own.depth.push_back(static_cast<int32_t>(operand.axes[2].At(at)));
      }
      before += operand.axes[2].size();
      part.operands.push_back(std::move(own));
    }
    part.for_rows = Pack(product, first, depth, width_);
    if (routines_.tiles) {
      const int64_t outputs = product.outputs;
      const bool six = 20 * DivideUp(outputs, 6) * 6 <= 21 * DivideUp(outputs, 4) * 4;
      part.for_tiles = Pack(product, first, depth, outputs <= 2 ? 2 : six ? 6 : 4);
    }
    for (const PackedWeights* packed : {&part.for_rows, &part.for_tiles}) {
      routines_.weight_bytes += 4 * product.groups * packed->panels * packed->width * depth;
    }
    return part;
  }

  LoopRoutine Make(const LoopStep& loop) { return {loop.count, Make(loop.body), loop.over_steps}; }

  const Plan& plan_;
  int64_t width_;
  Arena arena_;
  Routines routines_;
};

}  // namespace

Routines MakeRoutines(const Plan& plan, int64_t width, bool may_tile) {
  return Maker(plan, width, may_tile).Make();
}

}  // namespace rondo::engine::cpu
