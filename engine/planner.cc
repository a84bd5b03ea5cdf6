// From a graph to its plan.
#include <algorithm>
#include <optional>
#include <utility>

#include "engine/plan.h"
#include "engine/step_list.h"
#include "graph/interpreter.h"

namespace rondo::engine {
namespace {

using graph::Layout;
using graph::Node;
using graph::NodeId;
using graph::Op;
using graph::View;
using Kind = Instruction::Kind;

constexpr int32_t kMostInlined = 48;  // Operations in one expression.

struct Shared {
  int32_t AddStorage(Storage storage) {
    plan.storages.push_back(std::move(storage));
    return static_cast<int32_t>(plan.storages.size() - 1);
  }
  Access Scratch(graph::Type type, int64_t size) {
    return {AddStorage({.type = type, .size = size}), 0, {Layout(size, 1)}};
  }

  const PlanOptions& options;
  std::vector<Error>& faults;
  Plan plan;
  size_t deepest = 0;
};

// Plans a graph, or a loop's body. A map that only maps read, each element once, gets no memory:
// it is computed where it is read.
class Planner {
 public:
  // `inputs` says where each input begins. `depth` counts the loops around the graph.
  Planner(Shared& shared, const graph::Graph& graph, std::vector<Access> inputs, size_t depth)
      : shared_(shared),
        graph_(graph),
        inputs_(std::move(inputs)),
        depth_(depth),
        uses_(CountUses(graph)),
        result_nodes_(FindResults(graph)),
        places_(graph.nodes.size()) {
    shared.deepest = std::max(shared.deepest, depth);
    FindInlined();
  }

  // `outputs` says where each goes. The first `carried` are those of the inputs too.
  std::vector<Step> Run(const std::vector<Access>& outputs, size_t carried) && {
    std::vector<bool> direct(outputs.size());
    for (size_t index = carried; index < outputs.size(); ++index) {
      const View& result = graph_.results[index];
      direct[index] = CanWriteInPlace(result);
      if (direct[index]) destinations_[result.node] = outputs[index];
    }
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (!inlined_[id]) Place(id);
    }
    for (size_t index = carried; index < outputs.size(); ++index) {
      if (!direct[index]) Store(graph_.results[index], outputs[index], /*eager=*/true);
    }
    Carry(std::span(outputs).first(carried));
    return std::move(steps_).Take();
  }

  // For a graph with states: a loop over a launch's steps, which carries them in scratch memory.
  std::vector<Step> RunOverSteps(std::vector<Access> outputs) && {
    const size_t states = graph_.states.size();
    for (Storage& port : shared_.plan.storages)
      port.moves = std::cmp_greater_equal(port.port, states);
    graph::Graph body = graph_;
    body.results.insert(body.results.end(), graph_.results.begin(), graph_.results.end());
    for (size_t index = 0; index < states; ++index) {
      const Access carried =
          shared_.Scratch(TypeOf(body.results[index]), body.results[index].size());
      Copy(std::exchange(inputs_[index], carried), carried);
    }
    outputs.insert(outputs.begin(), inputs_.begin(), inputs_.begin() + std::ssize(graph_.states));
    LoopStep loop{.body = Planner(shared_, body, inputs_, 1).Run(outputs, states),
                  .over_steps = true};
    JoinIntoScan(loop, 0);
    steps_.Add({std::move(loop)});
    return std::move(steps_).Take();
  }

 private:
  void FindInlined() {
    std::vector<int64_t> read(graph_.nodes.size());
    const auto note = [&](const View& view, bool in_map) {
      const int64_t size = graph_.nodes[view.node].size;
      read[view.node] = std::min(read[view.node] + (in_map ? view.size() : size + 1), size + 1);
    };
    for (const Node& node : graph_.nodes) {
      for (const View& operand : node.operands) {
        note(operand, node.as<graph::Map>() || node.as<graph::Join>());
      }
    }
    for (const View& result : graph_.results) note(result, true);
    std::vector<int32_t> operations(graph_.nodes.size());
    for (const Node& node : graph_.nodes) {
      const size_t id = inlined_.size();
      const auto* map = node.as<graph::Map>();
      int32_t count = 1;
      for (const View& operand : node.operands) count += operations[operand.node];
      inlined_.push_back(map && !CanFault(map->op, TypeOf(node.operands.back())) &&
                         read[id] <= node.size && count <= kMostInlined);
      if (inlined_.back()) operations[id] = count;
    }
  }

  graph::Type TypeOf(const View& view) const { return graph_.nodes[view.node].type; }
  Storage::Kind KindOf(const Access& access) const {
    return shared_.plan.storages[access.storage].kind;
  }

  // Whether it is stacked by a loop that has nothing but maps, which can write anywhere.
  bool IsStackOfMaps(const Node& result) const {
    const auto& loop = *graph_.nodes[result.operands[0].node].as<graph::Loop>();
    return result.as<graph::ResultOf>()->output >= loop.carried &&
           std::ranges::all_of(loop.body->nodes, [](const Node& node) {
             return node.operands.empty() || node.as<graph::Map>();
           });
  }

  bool CanWriteInPlace(const View& result) const {
    const Node& node = graph_.nodes[result.node];
    if (node.as<graph::ResultOf>() && !IsStackOfMaps(node)) return false;
    if (shared_.options.reads_outputs && depth_ == 0 && !inlined_[result.node]) {
      return result.Shows(node.size) && !node.operands.empty() &&
             !destinations_.contains(result.node);
    }
    const bool sums = node.as<graph::Product>() || node.as<graph::Reduce>();
    const bool may = depth_ > 0 || !shared_.options.sums_on_scratch;
    return uses_[result.node] == 1 && result.Shows(node.size) &&
           (node.as<graph::Join>() || node.as<graph::ResultOf>() || (sums && may));
  }

  static Access Shifted(Access base, int64_t offset, std::vector<Layout> axes) {
    base.offset += offset;
    base.axes = std::move(axes);
    return base;
  }

  Access Read(const View& view) { return Shifted(Place(view.node), view.offset, view.axes); }
  Access ReadFlat(const View& view) { return Read({view.node, view.offset, {view.flat()}}); }

  // For a step that is no map.
  Access ReadOperand(const View& view, const Node& reader) {
    const Storage::Kind kind = KindOf(Place(view.node));
    if (!shared_.options.sums_on_scratch || kind == Storage::Kind::kScratch ||
        (kind == Storage::Kind::kConstant && reader.as<graph::Reduce>())) {
      return Read(view);
    }
    if (!copies_.contains(view.node)) {
      const Node& node = graph_.nodes[view.node];
      copies_[view.node] = shared_.Scratch(node.type, node.size);
      Copy(ReadFlat({view.node, 0, {Layout(node.size, 1)}}), copies_[view.node]);
    }
    return Shifted(copies_[view.node], view.offset, view.axes);
  }

  // Appends the code that gives the elements of a view, and returns the name of their value.
  int32_t Compute(const View& view, MapStep& map) {
    const Node& node = graph_.nodes[view.node];
    const Layout flat = view.flat();
    if (const auto* constant = node.as<graph::Constant>(); constant && flat.broadcast()) {
      Instruction number{Kind::kNumber, node.type};
      if (node.type == graph::Type::kFloat) {
        number.number.real = constant->values->floats[view.offset];
      } else {
        number.number.integer = constant->values->integers[view.offset];
      }
      return Append(std::move(number), map);
    }
    if (inlined_[view.node] && !places_[view.node]) {
      std::vector<View> operands;
      for (const View& operand : node.operands) {
        const Layout own = operand.flat();
        if (auto axes = own.Select(view.offset, {&flat, 1})) {
          operands.push_back(
              {operand.node, operand.offset + own.At(view.offset), *std::move(axes)});
        }
      }
      if (operands.size() == node.operands.size()) return Apply(node, operands, map);
    }
    return Append({.kind = Kind::kLoad, .type = node.type, .access = ReadFlat(view)}, map);
  }

  int32_t Apply(const Node& node, std::span<const View> operands, MapStep& map) {
    Instruction apply{Kind::kApply, node.type, node.as<graph::Map>()->op};
    for (size_t at = 0; at < operands.size(); ++at) apply.operands[at] = Compute(operands[at], map);
    if (apply.op == Op::kCopy) return apply.operands[0];
    if (CanFault(apply.op, TypeOf(operands.back()))) {
      shared_.faults.push_back(graph::FaultIn(apply.op, node.origin));
      apply.fault = static_cast<int32_t>(shared_.faults.size());
    }
    return Append(std::move(apply), map);
  }

  void Finish(MapStep map, int32_t value, Access to, const std::string& origin, bool eager) {
    const graph::Type type = map.code[value].type;
    Append({Kind::kStore, type, Op::kCopy, {value}, std::move(to)}, map);
    steps_.Add({std::move(map), origin}, eager);
  }

  void Store(const View& view, const Access& to, bool eager) {
    if (view.size() == 0) return;
    MapStep map{view.size()};
    const int32_t value = Compute(view, map);
    Finish(std::move(map), value, to, graph_.nodes[view.node].origin, eager);
  }

  void Copy(const Access& from, const Access& to) {
    const Storage& storage = shared_.plan.storages[from.storage];
    MapStep map{from.axes[0].size(), {{.kind = Kind::kLoad, .type = storage.type, .access = from}}};
    if (map.size > 0) Finish(std::move(map), 0, to, "", /*eager=*/false);
  }

  // No next value may be overwritten, or be computed from one that has been, before it is read.
  void Carry(std::span<const Access> carried) {
    std::vector<Access> sources;
    for (size_t index = 0; index < carried.size(); ++index) {
      const View& next = graph_.results[index];
      Access source = ReadFlat(next);
      if (graph_.nodes[next.node].as<graph::Input>() && source != carried[index]) {
        const Access held = shared_.Scratch(TypeOf(next), next.size());
        Copy(std::exchange(source, held), held);
      }
      sources.push_back(std::move(source));
    }
    for (size_t index = 0; index < carried.size(); ++index) {
      if (sources[index] != carried[index]) Copy(sources[index], carried[index]);
    }
  }

  // Where a node's value begins. The first call adds its steps.
  Access Place(NodeId id) {
    if (const std::optional<Access>& placed = places_[id]) return *placed;
    const Node& node = graph_.nodes[id];
    Access place;
    if (const auto* input = node.as<graph::Input>()) {
      place = inputs_[input->port];
    } else if (const auto* constant = node.as<graph::Constant>()) {
      place.storage =
          shared_.AddStorage({Storage::Kind::kConstant, node.type, node.size, 0, constant->values});
    } else if (const auto* result = node.as<graph::ResultOf>()) {
      place = loop_results_.at(node.operands[0].node)[result->output];
    } else if (const auto* loop = node.as<graph::Loop>()) {
      loop_results_[id] = AddLoop(id, *loop);
    } else {
      const bool direct = destinations_.contains(id);
      place = direct ? destinations_[id] : shared_.Scratch(node.type, node.size);
      AddSteps(node, place, direct);
    }
    return places_[id].emplace(place);
  }

  void AddSteps(const Node& node, const Access& to, bool direct) {
    MapStep map{node.size};
    if (node.as<graph::Map>()) {
      const int32_t value = Apply(node, node.operands, map);
      return Finish(std::move(map), value, to, node.origin, false);
    }
    if (node.as<graph::Gather>()) {
      const int32_t index = Compute(node.operands[1], map);
      const int32_t value =
          Append({Kind::kGather, node.type, Op::kCopy, {index}, Read(node.operands[0])}, map);
      return Finish(std::move(map), value, to, node.origin, false);
    }
    if (const auto* join = node.as<graph::Join>()) {
      for (size_t index = 0; index < join->parts.size(); ++index) {
        const graph::Join::Part& part = join->parts[index];
        Store(node.operands[index], Shifted(to, part.offset, {part.layout}), direct);
      }
      return;
    }
    std::vector<Access> operands;
    operands.reserve(node.operands.size());
    for (const View& operand : node.operands) operands.push_back(ReadOperand(operand, node));
    if (const auto* reduce = node.as<graph::Reduce>()) {
      return steps_.Add({ReduceStep{reduce->reduction, std::move(operands), to}, node.origin});
    }
    steps_.Add({ProductStep{*node.as<graph::Product>(), std::move(operands), to}, node.origin});
  }

  // Each pass of a loop here moves it so far.
  Access Moving(Access access, int64_t stride) const {
    if (stride == 0) return access;
    access.per_pass.resize(depth_);
    access.per_pass.push_back(stride);
    return access;
  }

  // Returns where its results are.
  std::vector<Access> AddLoop(NodeId id, const graph::Loop& loop) {
    const Node& node = graph_.nodes[id];
    std::vector<Access> inputs, outputs, results;
    for (const graph::Port& port : loop.body->outputs) {
      const int64_t size = Elements(port.shape);
      const bool carried = std::ssize(results) < loop.carried;
      const auto own = result_nodes_[id].find(static_cast<int32_t>(results.size()));
      results.push_back(
          own != result_nodes_[id].end() && destinations_.contains(own->second)
              ? destinations_[own->second]
              : shared_.Scratch(graph::TypeOf(port.type), carried ? size : loop.count * size));
      outputs.push_back(Moving(Shifted(results.back(), 0, {Layout(size, 1)}), carried ? 0 : size));
    }
    for (const View& operand : node.operands) {
      if (std::ssize(inputs) < loop.carried) {
        Store(operand, results[inputs.size()], /*eager=*/false);
        inputs.push_back(results[inputs.size()]);
      } else {
        const auto passes = operand.axes[0].modes();
        inputs.push_back(Moving(Read(operand), passes.empty() ? 0 : passes[0].stride));
      }
    }
    LoopStep step{
        loop.count,
        Planner(shared_, *loop.body, std::move(inputs), depth_ + 1).Run(outputs, loop.carried)};
    JoinIntoScan(step, depth_);
    steps_.Add({std::move(step), node.origin});
    return results;
  }

  Shared& shared_;
  const graph::Graph& graph_;
  std::vector<Access> inputs_;
  size_t depth_;
  std::vector<int32_t> uses_;
  std::map<NodeId, std::map<int32_t, NodeId>> result_nodes_;
  std::vector<bool> inlined_;
  std::vector<std::optional<Access>> places_;
  std::map<NodeId, Access> destinations_, copies_;
  std::map<NodeId, std::vector<Access>> loop_results_;
  StepList steps_;
};

}  // namespace

Result<Plan> MakePlan(const graph::Graph& graph, const PlanOptions& options,
                      std::vector<Error>& faults) {
  Shared shared{options, faults};
  const auto add_ports = [&](const std::vector<graph::Port>& ports) {
    std::vector<Access> accesses;
    for (const graph::Port& port : ports) {
      const auto index = static_cast<int32_t>(shared.plan.storages.size());
      const int64_t size = Elements(port.shape);
      shared.AddStorage({Storage::Kind::kPort, graph::TypeOf(port.type), size, index});
      accesses.push_back({index, 0, {Layout(size, 1)}});
    }
    return accesses;
  };
  std::vector<Access> inputs = add_ports(graph.inputs);
  const std::vector<Access> outputs = add_ports(graph.outputs);
  Planner planner(shared, graph, std::move(inputs), 0);
  shared.plan.steps = graph.states.empty() ? std::move(planner).Run(outputs, 0)
                                           : std::move(planner).RunOverSteps(outputs);
  if (shared.deepest > Plan::kMostLoopDepth) {
    return Fail(Code::kUnimplemented, "its loops lie {} deep; the limit is {}", shared.deepest,
                Plan::kMostLoopDepth);
  }
  RemoveDeadCode(shared.plan);
  return std::move(shared.plan);
}

}  // namespace rondo::engine
