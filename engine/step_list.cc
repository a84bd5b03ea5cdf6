#include "engine/step_list.h"

#include <algorithm>
#include <utility>

namespace rondo::engine {
namespace {

using Kind = Instruction::Kind;

constexpr size_t kMostInstructions = 160;  // Of a map that others join.
constexpr size_t kMostScanned = 64;        // Storages of a scan, which one kernel has to take.
constexpr size_t kMostStepsBack = 1024;

// Whether each element of `later` can run right after the same element of `earlier`.
bool CanJoin(const MapStep& earlier, const MapStep& later) {
  if (earlier.size != later.size || earlier.code.size() + later.code.size() > kMostInstructions) {
    return false;
  }
  for (const Instruction& own : later.code) {
    for (const Instruction& other : earlier.code) {
      const bool one_writes = (own.kind == Kind::kStore) != (other.kind == Kind::kStore);
      if (one_writes && own.has_access() && other.has_access() &&
          own.access.storage == other.access.storage && own.access != other.access) {
        return false;
      }
    }
  }
  return true;
}

// Appends those instructions of `from` that are `kept`.
void AppendAll(const MapStep& from, const std::vector<bool>& kept, MapStep& to) {
  std::vector<int32_t> renamed(from.code.size());
  for (size_t at = 0; at < from.code.size(); ++at) {
    if (!kept[at]) continue;
    Instruction instruction = from.code[at];
    for (int32_t& operand : instruction.operands) operand = renamed[operand];
    renamed[at] = Append(std::move(instruction), to);
  }
}

// Whether each element reads only what it wrote itself, in the same place in every pass.
bool KeepsElementsApart(const MapStep& map, size_t depth) {
  for (const Instruction& own : map.code) {
    if (own.kind == Kind::kGather || own.fault != 0) return false;
    for (const Instruction& other : map.code) {
      if (own.kind == Kind::kLoad && other.kind == Kind::kStore &&
          own.access.storage == other.access.storage &&
          (own.access != other.access || own.access.per_pass.size() > depth)) {
        return false;
      }
    }
  }
  return true;
}

void RemoveDeadCode(const std::vector<bool>& wanted, std::vector<Step>& steps) {
  for (Step& step : steps) {
    if (auto* loop = std::get_if<LoopStep>(&step.work)) RemoveDeadCode(wanted, loop->body);
    auto* map = std::get_if<MapStep>(&step.work);
    if (map == nullptr) continue;
    std::vector<bool> kept(map->code.size());
    for (size_t at = kept.size(); at-- > 0;) {
      const Instruction& own = map->code[at];
      if (own.fault != 0 || (own.kind == Kind::kStore && wanted[own.access.storage])) {
        kept[at] = true;
      }
      for (int operand = 0; kept[at] && operand < own.operand_count(); ++operand) {
        kept[own.operands[operand]] = true;
      }
    }
    MapStep live{map->size};
    AppendAll(*map, kept, live);
    *map = std::move(live);
  }
  std::erase_if(steps, [](const Step& step) {
    const auto* map = std::get_if<MapStep>(&step.work);
    const auto* loop = std::get_if<LoopStep>(&step.work);
    return (map != nullptr && map->code.empty()) || (loop != nullptr && loop->body.empty());
  });
}

}  // namespace

int32_t Append(Instruction instruction, MapStep& map) {
  for (size_t at = map.code.size(); instruction.kind == Kind::kLoad && at-- > 0;) {
    const Instruction& earlier = map.code[at];
    if (!earlier.has_access() || earlier.access != instruction.access) continue;
    return earlier.kind == Kind::kStore ? earlier.operands[0] : static_cast<int32_t>(at);
  }
  map.code.push_back(std::move(instruction));
  return static_cast<int32_t>(map.code.size() - 1);
}

void StepList::Add(Step step, bool eager) {
  Touched touched;
  touched.Add(step);
  size_t place = steps_.size();
  const auto* map = std::get_if<MapStep>(&step.work);
  for (size_t back = 1; map && back <= std::min(steps_.size(), kMostStepsBack); ++back) {
    const size_t at = steps_.size() - back;
    if (!touched.WaitsFor(touched_[at])) continue;
    if (auto* earlier = std::get_if<MapStep>(&steps_[at].work);
        earlier && CanJoin(*earlier, *map)) {
      AppendAll(*map, std::vector(map->code.size(), true), *earlier);
      return touched_[at].Add(steps_[at]);
    }
    if (eager) place = at + 1;
    break;
  }
  steps_.insert(steps_.begin() + static_cast<ptrdiff_t>(place), std::move(step));
  touched_.insert(touched_.begin() + static_cast<ptrdiff_t>(place), std::move(touched));
}

void JoinIntoScan(LoopStep& loop, size_t depth) {
  MapStep joined;
  Touched touched;
  for (const Step& step : loop.body) {
    const auto* map = std::get_if<MapStep>(&step.work);
    if (map != nullptr && joined.code.empty()) joined.size = map->size;
    if (map == nullptr || !CanJoin(joined, *map)) return;
    AppendAll(*map, std::vector(map->code.size(), true), joined);
    touched.Add(step);
  }
  if (touched.read.size() + touched.written.size() > kMostScanned) return;
  if (loop.body.empty() || !KeepsElementsApart(joined, depth)) return;
  loop.body.resize(1);
  loop.body[0].work = std::move(joined);
  loop.is_scan = true;
}

void RemoveDeadCode(Plan& plan) {
  std::vector<bool> wanted;
  wanted.reserve(plan.storages.size());
  for (const Storage& storage : plan.storages) {
    wanted.push_back(storage.kind != Storage::Kind::kScratch);
  }
  for (const Step& step : plan.steps) {
    step.ForEachAccess([&](const Access& access, bool writes) {
      if (!writes) wanted[access.storage] = true;
    });
  }
  RemoveDeadCode(wanted, plan.steps);
}

}  // namespace rondo::engine
