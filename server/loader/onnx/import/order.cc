// Puts the steps of each block in an order in which they can run.
#include <algorithm>
#include <set>
#include <utility>

#include "server/loader/onnx/import/program.h"

namespace rondo::onnx::lowering {
namespace {

using Aliases = std::map<ValueId, ValueId>;

void Resolve(Aliases& aliases, std::vector<ValueId>& ids) {
  for (ValueId& id : ids) {
    std::vector<ValueId> chain;
    while (aliases.contains(id)) {
      chain.push_back(std::exchange(id, aliases[id]));
      if (chain.size() > aliases.size()) Reject("its Identity nodes form a cycle");
    }
    for (const ValueId link : chain) aliases[link] = id;
  }
}

// The steps' indices, each after those that it reads from, and otherwise as in the file.
std::vector<size_t> Sorted(const std::vector<Step>& steps) {
  std::map<ValueId, size_t> makers;
  for (size_t index = 0; index < steps.size(); ++index) {
    for (const ValueId id : steps[index].outputs) makers[id] = index;
  }
  makers.erase(kAbsent);
  std::vector<std::vector<size_t>> readers(steps.size());
  std::vector<int64_t> awaited(steps.size());
  std::set<size_t> ready;
  for (size_t index = 0; index < steps.size(); ++index) {
    for (const auto* ids : {&steps[index].inputs, &steps[index].captured}) {
      for (const ValueId id : *ids) {
        if (!makers.contains(id)) continue;
        readers[makers[id]].push_back(index);
        ++awaited[index];
      }
    }
    if (awaited[index] == 0) ready.insert(index);
  }
  std::vector<size_t> order;
  while (!ready.empty()) {
    order.push_back(ready.extract(ready.begin()).value());
    for (const size_t reader : readers[order.back()]) {
      if (--awaited[reader] == 0) ready.insert(reader);
    }
  }
  for (size_t index = 0; index < steps.size(); ++index) {
    if (awaited[index] > 0) Reject("{} waits for a cycle of nodes", steps[index].origin);
  }
  return order;
}

// Gives the values that the block takes from outside.
std::set<ValueId> OrderBlock(Aliases& aliases, Block& block) {
  Resolve(aliases, block.outputs);
  for (Step& step : block.steps) {
    Resolve(aliases, step.inputs);
    std::set<ValueId> captured;
    for (Block& inner : step.blocks) captured.merge(OrderBlock(aliases, inner));
    step.captured.assign(captured.begin(), captured.end());
  }
  const std::vector<size_t> order = Sorted(block.steps);
  std::set<ValueId> needed(block.outputs.begin(), block.outputs.end());
  std::vector<Step> kept;
  for (auto index = order.rbegin(); index != order.rend(); ++index) {
    Step& step = block.steps[*index];
    for (ValueId& id : step.outputs) id = needed.erase(id) > 0 ? id : kAbsent;
    if (std::ranges::count(step.outputs, kAbsent) == std::ssize(step.outputs)) continue;
    needed.insert(step.inputs.begin(), step.inputs.end());
    needed.insert(step.captured.begin(), step.captured.end());
    kept.push_back(std::move(step));
  }
  std::ranges::reverse(kept);
  block.steps = std::move(kept);
  for (const ValueId id : block.inputs) needed.erase(id);
  needed.erase(kAbsent);
  return needed;
}

}  // namespace

void OrderSteps(Program& program) {
  OrderBlock(program.aliases, program.main);
  program.aliases.clear();
}

}  // namespace rondo::onnx::lowering
