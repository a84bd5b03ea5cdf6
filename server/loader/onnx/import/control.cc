// Operators with subgraphs.
#include <algorithm>
#include <limits>
#include <utility>

#include "server/loader/onnx/import/evaluator.h"
#include "server/loader/onnx/import/iteration.h"

namespace rondo::onnx::lowering {
namespace {

void CheckCounts(bool sound) {
  if (!sound) Reject("its inputs and outputs do not match those of its subgraph in number");
}

void CheckIf(const Program& /*program*/, const Step& step) {
  for (const Block& branch : step.blocks) {
    CheckCounts(branch.inputs.empty() && branch.outputs.size() == step.outputs.size());
  }
}

void If(Operation& op) {
  const Block& branch = op.step.blocks[op.evaluator.IsTrue(op.item(0)) ? 0 : 1];
  op.evaluator.Run(branch);
  for (const ValueId id : branch.outputs) op.Give(op.evaluator[id]);
}

void CheckLoop(const Program& /*program*/, const Step& step) {
  const Block& body = step.blocks[0];
  CheckCounts(body.inputs.size() == std::max<size_t>(step.inputs.size(), 2) &&
              body.outputs.size() + 1 >= body.inputs.size() &&
              step.outputs.size() < body.outputs.size());
}

// As in ONNX Runtime, the body's condition ends it even where the node gives no first one, and the
// body's declared ranks say whether its counter and condition are scalars.
void Loop(Operation& op) {
  const Block& body = op.step.blocks[0];
  const auto shape_of = [&](size_t index) {
    return Shape(std::min(body.input_ranks[index], 1), 1);
  };
  Iteration loop{.origin = op.step.origin,
                 .body = &body,
                 .limit = op.HasInput(0) ? op.ConstantInt(0) : std::numeric_limits<int64_t>::max(),
                 .conditional = true,
                 .counter = body.inputs[0],
                 .counter_shape = shape_of(0)};
  const bool begins = !op.HasInput(1) || op.evaluator.IsTrue(op.item(1));
  loop.carried = {{body.inputs[1], body.outputs[0],
                   Array{op.b.Full(shape_of(1), Type::kFloat, begins ? 1 : 0), DType::kBool}}};
  for (size_t index = 2; index < body.inputs.size(); ++index) {
    loop.carried.push_back(
        {body.inputs[index], body.outputs[index - 1], op.evaluator.Counted(op.item(index))});
  }
  loop.stacked.assign(body.outputs.begin() + std::ssize(loop.carried), body.outputs.end());
  const Outcome outcome = Iterate(op.evaluator, loop);
  for (size_t index = 1; index < outcome.carried.size(); ++index) op.Give(outcome.carried[index]);
  for (const Array& stack : outcome.stacks) op.Give(stack);
}

void CheckScan(const Program& /*program*/, const Step& step) {
  const Block& body = step.blocks[0];
  const int64_t scanned = step.attributes.Int("num_scan_inputs"), inputs = std::ssize(body.inputs);
  CheckCounts(scanned >= 1 && scanned <= inputs &&
              std::ssize(step.inputs) == inputs + (step.opset < 9 ? 1 : 0) &&
              std::ssize(body.outputs) >= inputs - scanned &&
              step.outputs.size() <= body.outputs.size());
}

Shape Settings(const Operation& op, std::string_view name, size_t count) {
  Shape values = op.Ints(name, Shape(count));
  if (values.size() != count) Reject("it has {} {}, and needs {}", values.size(), name, count);
  return values;
}

// Takes and gives what a Scan of opset 9 does.
std::vector<Array> Scanned(Operation& op, const std::vector<Array>& inputs) {
  Emitter& b = op.b;
  const Block& body = op.step.blocks[0];
  const int64_t scanned = op.Int("num_scan_inputs"), carried = std::ssize(inputs) - scanned;
  Iteration scan{.origin = op.step.origin,
                 .body = &body,
                 .stacked = {body.outputs.begin() + carried, body.outputs.end()}};
  for (int64_t index = 0; index < carried; ++index)
    scan.carried.push_back({body.inputs[index], body.outputs[index], inputs[index]});
  Shape axes = Settings(op, "scan_input_axes", scanned);
  Shape reversed =
      Settings(op, op.step.opset < 9 ? "directions" : "scan_input_directions", scanned);
  for (int64_t index = 0; index < scanned; ++index) {
    const auto& [given, type] = inputs[carried + index];
    const Value all = b.MoveAxis(given, axes[index], 0);
    if (index > 0 && all.size(0) != scan.limit)
      Reject("it scans inputs of {} and of {} steps", scan.limit, all.size(0));
    scan.limit = all.size(0);
    scan.scanned.emplace_back(body.inputs[carried + index],
                              Array{reversed[index] != 0 ? b.Reverse(all, 0) : all, type});
  }
  const Outcome outcome = Iterate(op.evaluator, scan);
  std::vector<Array> outputs;
  outputs.reserve(body.outputs.size());
  for (const Item& last : outcome.carried) outputs.push_back(ArrayOf(last));
  axes = Settings(op, "scan_output_axes", scan.stacked.size());
  reversed = Settings(op, "scan_output_directions", scan.stacked.size());
  for (size_t index = 0; index < scan.stacked.size(); ++index) {
    const auto& [all, type] = outcome.stacks[index];
    outputs.push_back(
        {b.MoveAxis(reversed[index] != 0 ? b.Reverse(all, 0) : all, 0, axes[index]), type});
  }
  return outputs;
}

void Scan(Operation& op) {
  std::vector<Array> inputs;
  inputs.reserve(op.inputs());
  for (int64_t index = 0; index < op.inputs(); ++index) inputs.push_back(op.array(index));
  for (const Array& output : Scanned(op, inputs)) op.Give(output);
}

// In opset 8, every tensor has a batch axis first, and each row may have a length.
void BatchedScan(Operation& op) {
  Emitter& b = op.b;
  const int64_t carried = op.inputs() - 1 - op.Int("num_scan_inputs");
  const Value& scanned = op.InputFrom(op.inputs() - 1, 2);
  const int64_t batch = Bounded(scanned.size(0), 1, "batch's size"), steps = scanned.size(1);
  std::vector<std::vector<Value>> rows(op.step.outputs.size());
  std::vector<Array> outputs;
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t length =
        op.HasInput(0) ? b.ReadIntegers(b.At(op.InputShaped(0, {batch}), 0, row))[0] : steps;
    std::vector<Array> inputs;
    for (int64_t index = 1; index < op.inputs(); ++index) {
      const Value own = b.At(op.input(index), 0, row);
      inputs.push_back({index <= carried ? own : b.Slice(own, 0, 0, length), op.type(index)});
    }
    op.evaluator.Count(op.inputs());
    outputs = Scanned(op, inputs);
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      const Value& own = outputs[index].value;
      rows[index].push_back(index < carried ? own : b.Extract(own, 0, 0, steps));
    }
  }
  for (size_t index = 0; index < rows.size(); ++index)
    op.Give(b.Stack(rows[index], 0), outputs[index].type);
}

void CheckSequenceMap(const Program& /*program*/, const Step& step) {
  const Block& body = step.blocks[0];
  CheckCounts(body.inputs.size() == step.inputs.size() &&
              body.outputs.size() == step.outputs.size());
}

void SequenceMap(Operation& op) {
  const Block& body = op.step.blocks[0];
  std::vector<Sequence> results(body.outputs.size());
  const size_t length = op.sequence(0).size();
  for (size_t position = 0; position < length; ++position) {
    for (size_t index = 0; index < body.inputs.size(); ++index) {
      const auto* all = std::get_if<Sequence>(&op.item(index));
      if (all != nullptr && all->size() != length) Reject("its sequences differ in length");
      op.evaluator[body.inputs[index]] = all != nullptr ? (*all)[position] : op.array(index);
    }
    op.evaluator.Run(body);
    for (size_t index = 0; index < results.size(); ++index)
      results[index].push_back(ArrayOf(op.evaluator[body.outputs[index]]));
  }
  for (Sequence& result : results) op.Give(std::move(result));
}

constexpr Rule kRules[] = {
    {.name = "If",
     .lower = If,
     .attributes = "then_branch:graph else_branch:graph",
     .constant = Inputs(0),
     .check = CheckIf},
    {.name = "Loop",
     .lower = Loop,
     .attributes = "body:graph",
     .constant = Inputs(0, 1),
     .check = CheckLoop},
    {.name = "Scan",
     .lower = BatchedScan,
     .attributes = "body:graph directions num_scan_inputs",
     .constant = Inputs(0),
     .check = CheckScan},
    {.name = "Scan",
     .lower = Scan,
     .attributes = "body:graph num_scan_inputs scan_input_axes scan_input_directions "
                   "scan_output_axes scan_output_directions",
     .since = 9,
     .check = CheckScan},
    {.name = "SequenceMap",
     .lower = SequenceMap,
     .attributes = "body:graph",
     .check = CheckSequenceMap},
};

}  // namespace

std::span<const Rule> ControlRules() { return kRules; }

}  // namespace rondo::onnx::lowering
