#include "engine/plan.h"

#include <algorithm>

#include "base/format.h"

namespace rondo::engine {

void Step::ForEachAccess(const std::function<void(const Access&, bool writes)>& visit) const {
  std::visit(
      [&]<typename Work>(const Work& own) {
        if constexpr (std::same_as<Work, MapStep>) {
          for (const Instruction& at : own.code) {
            if (at.has_access()) visit(at.access, at.kind == Instruction::Kind::kStore);
          }
        } else if constexpr (std::same_as<Work, LoopStep>) {
          for (const Step& step : own.body) step.ForEachAccess(visit);
        } else {
          for (const Access& operand : own.operands) visit(operand, false);
          visit(own.out, true);
        }
      },
      work);
}

int64_t Step::Work() const {
  if (const auto* map = std::get_if<MapStep>(&work)) return map->size * std::ssize(map->code);
  if (const auto* reduce = std::get_if<ReduceStep>(&work)) {
    return graph::Layout::Merge(reduce->operands[0].axes).size();
  }
  if (const auto* step = std::get_if<ProductStep>(&work)) {
    return step->product.places * std::ssize(*step->product.weights);
  }
  const auto& loop = std::get<LoopStep>(work);
  double pass = 0;
  for (const Step& step : loop.body) pass += static_cast<double>(step.Work());
  return static_cast<int64_t>(std::min(pass * static_cast<double>(loop.count), 0x1p60));
}

std::string Step::Text() const {
  std::string text;
  if (const auto* map = std::get_if<MapStep>(&work)) {
    std::string names;
    for (const Instruction& at : map->code) {
      const std::string name =
          Format(" {}", at.kind == Instruction::Kind::kGather ? "gather" : Name(at.op));
      if (name != " copy" && !names.contains(name)) names += name;
    }
    text = Format("map {}:{}", map->size, names.empty() ? " copy" : names);
  } else if (const auto* reduce = std::get_if<ReduceStep>(&work)) {
    const std::vector<graph::Layout>& axes = reduce->operands[0].axes;
    text = Format("{} {} x {}", Name(reduce->reduction), axes[0].size(), axes[1].size());
  } else if (const auto* step = std::get_if<ProductStep>(&work)) {
    const graph::Product& product = step->product;
    text = Format("product {} x {} -> {}", product.places * product.groups, product.depth(),
                  product.outputs);
  } else {
    const auto& loop = std::get<LoopStep>(work);
    text = loop.is_scan
               ? Format("scan of {} x {}", loop.count, std::get<MapStep>(loop.body[0].work).size)
               : Format("loop of {} steps, {} times", loop.body.size(), loop.count);
  }
  return origin.empty() ? text : Format("{}  # {}", text, origin);
}

void Touched::Add(const Step& step) {
  step.ForEachAccess(
      [&](const Access& access, bool writes) { (writes ? written : read).insert(access.storage); });
}

// Two steps write the same storage only in parts of their own, or with a reader between them.
bool Touched::WaitsFor(const Touched& earlier) const {
  return std::ranges::any_of(read, [&](int32_t at) { return earlier.written.contains(at); }) ||
         std::ranges::any_of(written, [&](int32_t at) { return earlier.read.contains(at); });
}

int64_t BytesOf(const Plan& plan, const Step& step) {
  if (const auto* loop = std::get_if<LoopStep>(&step.work)) {
    int64_t bytes = 0;
    for (const Step& inner : loop->body) bytes += BytesOf(plan, inner);
    return bytes;
  }
  const auto* product = std::get_if<ProductStep>(&step.work);
  int64_t bytes = product ? 4 * std::ssize(*product->product.weights) : 0;
  step.ForEachAccess([&](const Access& access, bool /*writes*/) {
    const Storage& storage = plan.storages[access.storage];
    bytes +=
        std::min(graph::Layout::Merge(access.axes).distinct(), storage.size) * SizeOf(storage.type);
  });
  return bytes;
}

}  // namespace rondo::engine
