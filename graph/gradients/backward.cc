#include "graph/gradients/backward.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "graph/gradients/rules.h"

namespace rondo::graph {
namespace {

// A map is kept for the backward pass, and not computed again, past so many operations.
constexpr int kMostRecomputed = 12;

// The same loop, which also stacks what each pass is given to carry.
Node WithHistory(Node node) {
  auto& loop = std::get<Loop>(node.kind);
  Graph body = *loop.body;
  for (int32_t index = 0; index < loop.carried; ++index) {
    const Port& port = body.outputs.emplace_back(body.inputs[index]);
    const int64_t size = Elements(port.shape);
    body.results.push_back({static_cast<NodeId>(body.nodes.size()), 0, {Layout(size, 1)}});
    body.nodes.push_back({Input{index}, TypeOf(port.type), size});
  }
  loop.body = std::make_shared<Graph>(std::move(body));
  return node;
}

// The backward pass of one loop, as a loop from its last pass to its first.
class ReversedLoop {
 public:
  // `operands` are the loop's, with each pass's own in place of the first carried values.
  ReversedLoop(Builder& builder, const Loop& loop, Flow::Ports flow, std::vector<Value> operands)
      : b_(builder), loop_(loop), flow_(std::move(flow)), operands_(std::move(operands)) {}

  // From the gradient at each result that has one, to that at each operand that has. An operand
  // that is the same in every pass gets the sum of them all.
  std::vector<std::optional<Value>> Run(std::span<const Value> at_results) {
    const auto carried_seeds =
        std::count(flow_.outputs.begin(), flow_.outputs.begin() + loop_.carried, true);
    std::vector<Value> carried(at_results.begin(), at_results.begin() + carried_seeds), scanned;
    for (size_t index = 0; index < operands_.size(); ++index) {
      if (!IsConstantInLoop(index)) {
        scanned.push_back(Reversed(operands_[index]));
      } else if (flow_.inputs[index]) {
        carried.push_back(b_.Broadcast(b_.Float(0), {operands_[index].size(1)}));
      }
    }
    for (const Value& stacked : at_results.subspan(carried_seeds))
      scanned.push_back(Reversed(stacked));
    const std::vector<Value> results =
        b_.Repeat(loop_.count, carried, scanned, [&](auto given, auto slices) {
          return Pass(given.first(carried_seeds), given.subspan(carried_seeds), slices);
        });
    std::vector<std::optional<Value>> gradients(operands_.size());
    auto next = results.begin();
    for (const size_t index : ResultOrder()) {
      const bool stacked = std::cmp_greater_equal(index, loop_.carried) && !IsConstantInLoop(index);
      gradients[index] = stacked ? Reversed(*next++) : *next++;
    }
    return gradients;
  }

 private:
  bool IsConstantInLoop(size_t index) const {
    return std::cmp_greater_equal(index, loop_.carried) &&
           operands_[index].view.axes[0].broadcast();
  }

  Value Reversed(const Value& rows) { return b_.Slice(rows, 0, loop_.count - 1, loop_.count, -1); }

  // The operand that each result of the reversed loop is for: carried ones, sums, and stacks.
  std::vector<size_t> ResultOrder() const {
    std::vector<size_t> order;
    for (size_t index = 0; index < operands_.size(); ++index) {
      const bool carried = std::cmp_less(index, loop_.carried);
      if (carried ? flow_.outputs[index] : flow_.inputs[index]) order.push_back(index);
    }
    std::ranges::stable_partition(order, [&](size_t index) {
      return std::cmp_less(index, loop_.carried) || IsConstantInLoop(index);
    });
    return order;
  }

  std::vector<Value> Pass(std::span<const Value> at_carried, std::span<const Value> sums,
                          std::span<const Value> slices) {
    std::vector<Value> inputs, seeds(at_carried.begin(), at_carried.end()), outputs;
    auto slice = slices.begin();
    for (size_t index = 0; index < operands_.size(); ++index)
      inputs.push_back(IsConstantInLoop(index) ? b_.Slice(operands_[index], 0, 0, 1) : *slice++);
    seeds.insert(seeds.end(), slice, slices.end());
    const auto gradients =
        Backward(b_, *loop_.body, inputs, flow_.inputs, flow_.outputs).Gradients(seeds);
    auto sum = sums.begin();
    for (const size_t index : ResultOrder()) {
      const Shape shape = {inputs[index].size()};
      const std::optional<Value>& gradient = gradients[index];
      const Value own = gradient ? b_.Reshape(*gradient, shape) : b_.Broadcast(b_.Float(0), shape);
      outputs.push_back(IsConstantInLoop(index) ? b_.Apply(Op::kAdd, *sum++, own) : own);
    }
    return outputs;
  }

  Builder& b_;
  const Loop& loop_;
  Flow::Ports flow_;
  std::vector<Value> operands_;
};

}  // namespace

Backward::Backward(Builder& builder, const Graph& graph, std::span<const Value> inputs,
                   const std::vector<bool>& wanted, const std::vector<bool>& seeded)
    : builder_(builder), graph_(graph), flow_(graph, wanted, seeded), results_(FindResults(graph)) {
  for (const auto [index, result] : std::views::enumerate(graph.results)) {
    if (seeded[index]) seeded_.push_back(&result);
  }
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    values_.push_back(node.as<Loop>() && flow_.at(id)
                          ? builder.CallNode(WithHistory(node), values_, inputs)
                          : builder.CallNode(node, values_, inputs));
    adjoints_.emplace_back(builder, node.size);
  }
  FindRecomputed();
}

std::vector<Value> Backward::Outputs() const {
  std::vector<Value> outputs;
  outputs.reserve(graph_.results.size());
  for (const View& view : graph_.results)
    outputs.push_back(builder_.Select(values_[view.node][0], view));
  return outputs;
}

// Keeping the one large value that some maps follow from takes less memory than keeping theirs.
// What a product or a recurrence reads is kept anyway.
void Backward::FindRecomputed() {
  std::vector<bool> kept(graph_.nodes.size());
  for (const Node& node : graph_.nodes) {
    const auto* reduce = node.as<Reduce>();
    if (!node.has_results() && (reduce == nullptr || reduce->reduction != Reduction::kDot))
      continue;
    for (const View& operand : node.operands) kept[operand.node] = true;
  }
  std::vector<std::set<NodeId>> sources(graph_.nodes.size());
  std::vector<int> operations(graph_.nodes.size());
  for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
    const Node& node = graph_.nodes[id];
    operations[id] = 1;
    for (const View& operand : node.operands) {
      if (recomputed_[operand.node]) operations[id] += operations[operand.node];
      if (2 * graph_.nodes[operand.node].size > node.size)
        sources[id].merge(std::set(sources[operand.node]));
    }
    recomputed_.push_back(node.as<Map>() && !kept[id] && sources[id].size() <= 1 &&
                          operations[id] <= kMostRecomputed);
    if (!recomputed_[id]) sources[id] = {id};
  }
}

Value Backward::Saved(NodeId id) {
  if (!recomputed_[id] || values_[id][0].depth > 0) return values_[id][0];
  if (!again_.contains(id)) {
    const Node& node = graph_.nodes[id];
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const View& operand : node.operands) operands.push_back(Saved(operand));
    again_[id] = builder_.Add(node.kind, node.type, node.size, operands);
  }
  return again_[id];
}

void Backward::Add(const View& view, const Contribution& gradient) {
  if (flow_.at(view.node)) adjoints_[view.node].Add(view, gradient);
}

Value Backward::AtResult(NodeId id, int32_t result, const Shape& shape) {
  const auto found = results_[id].find(result);
  const std::optional<Value> total =
      found == results_[id].end() ? std::nullopt : adjoints_[found->second].Total();
  return total ? builder_.Reshape(*total, shape) : builder_.Broadcast(builder_.Float(0), shape);
}

std::vector<std::optional<Value>> Backward::Gradients(std::span<const Value> seeds) {
  for (const auto [view, seed] : std::views::zip(seeded_, seeds)) Add(*view, {seed});
  std::vector<std::optional<Value>> gradients(graph_.inputs.size());
  for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
    const Node& node = graph_.nodes[id];
    if (!flow_.at(id) || node.as<ResultOf>()) continue;
    builder_.set_origin(node.origin);
    if (const auto* input = node.as<Input>()) {
      gradients[input->port] = adjoints_[id].Total().transform([&](const Value& flat) {
        return builder_.Reshape(flat, graph_.inputs[input->port].shape);
      });
    } else {
      node.as<Loop>()      ? DeriveLoop(id)
      : node.has_results() ? DeriveRecurrence(id)
                           : DeriveValue(id);
    }
  }
  return gradients;
}

void Backward::DeriveValue(NodeId id) {
  const Node& node = graph_.nodes[id];
  const std::optional<Value> gradient = adjoints_[id].Total();
  if (!gradient) return;
  const Derivation derivation{builder_,
                              node,
                              *gradient,
                              [&](size_t operand) { return Saved(node.operands[operand]); },
                              [&] { return Saved(id); },
                              std::bind_front(&Backward::Add, this)};
  for (size_t operand = 0; operand < node.operands.size(); ++operand) {
    if (flow_.into(node, operand)) Derive(derivation, operand);
  }
}

void Backward::DeriveRecurrence(NodeId id) {
  const Node& node = graph_.nodes[id];
  std::vector<Value> at_results;
  for (const auto [index, result] : std::views::enumerate(values_[id]))
    at_results.push_back(AtResult(id, static_cast<int32_t>(index), result.shape()));
  bool of_weights = false;
  for (size_t operand = at_results.size(); operand < node.operands.size(); ++operand)
    of_weights = of_weights || flow_.into(node, operand);
  const std::vector<Value> gradients =
      builder_.RecurBackward(values_[id][0], at_results, of_weights);
  for (const auto [operand, gradient] : std::views::zip(node.operands, gradients))
    Add(operand, {gradient});
}

void Backward::DeriveLoop(NodeId id) {
  const Node& node = graph_.nodes[id];
  const Loop& loop = *node.as<Loop>();
  const Flow::Ports flow = flow_.InLoop(id);
  std::vector<Value> operands(values_[id].end() - loop.carried, values_[id].end()), at_results;
  for (const View& operand : node.operands | std::views::drop(loop.carried))
    operands.push_back(Saved(operand));
  for (int32_t index = 0; index < std::ssize(flow.outputs); ++index) {
    const int64_t size = Elements(loop.body->outputs[index].shape);
    if (flow.outputs[index])
      at_results.push_back(
          AtResult(id, index, index < loop.carried ? Shape{size} : Shape{loop.count, size}));
  }
  const auto gradients = ReversedLoop(builder_, loop, flow, std::move(operands)).Run(at_results);
  for (auto [view, gradient] : std::views::zip(node.operands, gradients)) {
    if (!gradient) continue;
    const bool summed = gradient->size() < view.size();
    Add(summed ? View{view.node, view.offset, {view.axes[1]}} : view, {*gradient});
  }
}

}  // namespace rondo::graph
