// Finds which values depend on the inputs' elements, and which must not.
#include <algorithm>

#include "server/loader/onnx/import/program.h"
#include "server/loader/onnx/import/rule.h"

namespace rondo::onnx::lowering {
namespace {

// For each value, its neighbours in one direction.
using Edges = std::vector<std::vector<ValueId>>;

std::vector<bool> Reach(const Edges& edges, std::vector<ValueId> pending) {
  std::vector<bool> reached(edges.size());
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (id == kAbsent || reached[id]) continue;
    reached[id] = true;
    pending.insert(pending.end(), edges[id].begin(), edges[id].end());
  }
  return reached;
}

class Tracer {
 public:
  explicit Tracer(Program& program)
      : program_(program), forward_(program.values), backward_(program.values) {}

  void Trace() {
    Visit(program_.main);
    program_.is_data = Reach(forward_, program_.main.inputs);
    std::vector<ValueId> required;
    for (const Requirement& at : requirements_) {
      required.push_back(at.id);
      if (!program_.is_data[at.id]) continue;
      Decline(
          "{}: its {} depends on the elements of the model's inputs, and the engine needs it "
          "to follow from shapes and constants",
          at.step->origin, at.role);
    }
    program_.sets_shape = Reach(backward_, required);
  }

 private:
  struct Requirement {
    ValueId id = kAbsent;
    const Step* step = nullptr;
    std::string role;
  };

  void Link(ValueId from, ValueId to) {
    forward_[from].push_back(to);
    backward_[to].push_back(from);
  }

  // Each to the one in the same place.
  void Link(std::span<const ValueId> from, std::span<const ValueId> to) {
    for (size_t index = 0; index < std::min(from.size(), to.size()); ++index) {
      Link(from[index], to[index]);
    }
  }

  // Exporters write numbers in f64, and cast them to f32. No other use of that type is taken.
  void CheckNarrow(std::span<const ValueId> ids) const {
    for (const ValueId id : ids) {
      const auto found = program_.literals.find(id);
      if (found != program_.literals.end() && found->second.type == DType::kF64) {
        Decline("the engine has no tensors of type f64");
      }
    }
  }

  void Visit(const Block& block) {
    CheckNarrow(block.outputs);
    for (const Step& step : block.steps) Naming(step.origin, [&] { Visit(step); });
  }

  void Visit(const Step& step) {
    const Rule& rule = *step.rule;
    if (rule.name != "Cast" || step.attributes.Element("to", DType::kOpaque) != DType::kF32) {
      CheckNarrow(step.inputs);
    }
    if (rule.check != nullptr) rule.check(program_, step);
    for (size_t index = 0; index < step.inputs.size(); ++index) {
      if (!Includes(rule.constant, index)) continue;
      requirements_.push_back({step.inputs[index], &step, Format("input {}", index)});
    }
    for (const Block& block : step.blocks) Visit(block);
    if (!step.blocks.empty()) return LinkBlocks(step);
    // A value in between keeps the edges from being as many as inputs times outputs.
    const auto between = static_cast<ValueId>(forward_.size());
    forward_.emplace_back();
    backward_.emplace_back();
    for (const ValueId id : step.Reads()) Link(id, between);
    for (const ValueId id : step.outputs) Link(between, id);
  }

  // The rules' checks have made sure of the counts of inputs and outputs.
  void LinkBlocks(const Step& step) {
    const Block& body = step.blocks[0];
    const std::span<const ValueId> given = step.inputs, inputs = body.inputs,
                                   outputs = body.outputs;
    if (step.rule->name == "Loop") {
      const size_t carried = inputs.size() - 2;
      requirements_.push_back({outputs[0], &step, "condition"});
      Link(given.subspan(std::min<size_t>(given.size(), 1)), inputs.subspan(1));
      Link(outputs, inputs.subspan(1));
      Link(inputs.last(carried), step.outputs);
      Link(outputs.subspan(1), step.outputs);
      return;
    }
    Link(given.last(inputs.size()), inputs);
    for (const Block& block : step.blocks) Link(block.outputs, step.outputs);
    if (step.rule->name == "Scan") {
      const auto carried = inputs.first(inputs.size() - step.attributes.Int("num_scan_inputs"));
      Link(outputs, carried);
      Link(carried, step.outputs);
    }
  }

  Program& program_;
  Edges forward_, backward_;
  std::vector<Requirement> requirements_;
};

}  // namespace

void TraceData(Program& program) { Tracer(program).Trace(); }

}  // namespace rondo::onnx::lowering
