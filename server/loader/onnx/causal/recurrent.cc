// Operators that carry a state along an axis.
#include <algorithm>
#include <ranges>
#include <utility>

#include "server/loader/onnx/causal/rule.h"
#include "server/loader/onnx/causal/windows.h"

namespace rondo::onnx::causal {
namespace {

// The inputs of RNN, GRU and LSTM.
constexpr size_t kRecurrentWeights = 2, kLengths = 4, kFirstH = 5;

// Leaves x only the place of the present step.
Steps TakePresent(Writer& writer, Fact& x) {
  if (PlainTime(x).newest < 0) RefuseLate(PlainTime(x));
  x = Narrow(writer, x, 0);
  return PlainTime(x);
}

// Puts a state in the place of an input, which gives that state's first value.
class Carried {
 public:
  Carried(Operation& op, size_t index, DType type, const Shape& shape) {
    const Fact first = op.input(index);
    op.CheckFixed(first);
    if (first.given() && first.shape != shape) Decline("has a first state of another shape");
    from_input_ = !first.as<Fixed>()->input.empty();
    state_ = op.writer.AddState(type, shape);
    op.first_states.insert(index);
    op.inputs.resize(std::max(op.inputs.size(), index + 1));
    op.inputs[index] = first.given() ? StartingFrom(op.writer, state_, first) : state_;
  }

  // Gives what the node's output is in the whole sequence.
  Fact Finish(Writer& writer, Fact next, const Steps& time) const {
    writer.SetNext(state_, next);
    next.kind = Last{writer.origin(), from_input_};
    if (time.extra == 0 && time.known == 0 && !time.at_least) return next;
    const std::string& culprit = time.culprit.empty() ? writer.origin() : time.culprit;
    return {Refused{Fail(Code::kFailedPrecondition, "{} looks ahead in time", culprit).error()}};
  }

 private:
  Fact state_;
  bool from_input_ = false;
};

void WantOutputs(Node& node, int count) {
  while (node.output_size() < count) node.add_output();
  for (int index = 0; index < count; ++index) node.set_output(index, "y");
}

// The steps lie along the node's batch, as where it runs along frequency.
Facts AcrossSteps(Operation& op) {
  Facts outputs = Stepwise(op, [](size_t input, int64_t axis) -> std::optional<int64_t> {
    if (input == kLengths) return 1;
    const bool has_batch = input == 0 || input == kFirstH || input == kFirstH + 1;
    return has_batch && axis == 1 ? std::optional(axis) : std::nullopt;
  });
  if (outputs[0].given()) std::get<Steps>(outputs[0].kind).axis = 2;
  return outputs;
}

Facts Recurrent(Operation& op) {
  if (op.time() == nullptr || op.time()->axis != 0) return AcrossSteps(op);
  if (const std::string_view way = op.Text("direction", "forward"); way != "forward")
    LooksAhead("looks ahead: its direction is {}", way);
  if (op.input().rank() != 3 || op.input(kRecurrentWeights).rank() != 3)
    Decline("has inputs of the wrong ranks");
  if (const Fact& lengths = op.input(kLengths); lengths.given()) {
    const auto is_whole = [&](Size size) { return size == op.input().SizeOf(0); };
    if (!lengths.as<Sizes>() || !std::ranges::all_of(lengths.ToSizes(), is_whole))
      Decline("has lengths other than the number of steps");
    op.inputs[kLengths] = {};
  }
  for (const Fact& operand : op.inputs | std::views::drop(1)) op.CheckFixed(operand);
  const Steps time = TakePresent(op.writer, op.inputs[0]);
  const Shape shape = {1, op.input().shape[1], op.input(kRecurrentWeights).shape[2]};
  std::vector<Carried> states;
  states.reserve(2);
  for (size_t index = 0; index < (op.node.op_type() == "LSTM" ? 2 : 1); ++index)
    states.emplace_back(op, kFirstH + index, op.input().type, shape);
  WantOutputs(op.node, 1 + static_cast<int>(states.size()));
  Facts outputs = op.writer.Add(op.node, op.inputs);
  outputs[0].kind = time;
  for (auto [state, output] : std::views::zip(states, outputs | std::views::drop(1)))
    output = state.Finish(op.writer, output, time);
  return outputs;
}

Facts Scan(Operation& op) {
  const int64_t scanned = op.Int("num_scan_inputs", 0), carried = std::ssize(op.inputs) - scanned;
  if (op.opset < 9 || scanned < 1 || carried < 0) Decline("has no rule in this form");
  for (const std::string_view name : {"scan_input_directions", "scan_output_directions"}) {
    if (std::ranges::any_of(op.Ints(name), std::identity()))
      LooksAhead("looks ahead: its direction is reverse");
  }
  Shape axes = op.Ints("scan_input_axes");
  axes.resize(scanned);
  std::optional<Steps> time;
  for (auto [x, axis] : std::views::zip(op.inputs | std::views::drop(carried), axes)) {
    if (!x.as<Steps>() || x.as<Steps>()->axis != AxisIndex(axis, x.rank()))
      Decline("scans another axis than time");
    const Steps own = TakePresent(op.writer, x);
    if (time && time->extra != own.extra) Decline("has inputs whose steps do not match");
    const bool at_least = own.at_least || (time && time->at_least);
    if (!time || own.known < time->known) time = own;
    time->at_least = at_least;
  }
  for (const Fact& captured : op.captures | std::views::values) op.CheckFixed(captured);
  if (!time) Decline("scans nothing");
  std::vector<Carried> states;
  states.reserve(carried);
  for (int64_t index = 0; index < carried; ++index)
    states.emplace_back(op, index, op.input(index).type, Shape(op.input(index).shape));
  WantOutputs(op.node, std::max(op.node.output_size(), static_cast<int>(carried)));
  Facts outputs = op.writer.Add(op.node, op.inputs, op.captures);
  for (auto [state, output] : std::views::zip(states, outputs))
    output = state.Finish(op.writer, output, *time);
  axes = op.Ints("scan_output_axes");
  axes.resize(outputs.size() - carried);
  for (auto [y, axis] : std::views::zip(outputs | std::views::drop(carried), axes)) {
    if (!y.given()) continue;
    time->axis = AxisIndex(axis, y.rank());
    y.kind = *time;
  }
  return outputs;
}

Facts Accumulate(Operation& op) {
  const Shape given = op.input(1).ToIntegers();
  if (given.size() != 1) Decline("needs one axis");
  const int64_t axis = AxisIndex(given[0], op.input().rank());
  if (op.time() == nullptr || op.time()->axis != axis) return StepwiseBut(op, Shape{axis});
  if (op.Int("reverse", 0) != 0) LooksAhead("looks ahead: its direction is reverse");
  Writer& writer = op.writer;
  const Steps time = PlainTime(op.input());
  if (time.newest < 0) RefuseLate(time);
  const bool sums = op.node.op_type() == "CumSum";
  const Fact present = Places(writer, op.input(), 0, 0);
  const Fact state = writer.AddState(present.type, present.shape);
  const Fact before = StartingFrom(writer, state, writer.Number(present.type, sums ? 0 : 1));
  const std::string_view join = sums ? "Add" : "Mul";
  writer.SetNext(state, writer.Apply(join, {before, present}));
  return {AlongTime(writer, writer.Apply(join, {before, writer.Apply(op.node, op.inputs)}), time)};
}

constexpr Rule kRules[] = {
    {"CumProd CumSum", Accumulate}, {"GRU LSTM RNN", Recurrent}, {"Scan", Scan}};

}  // namespace

std::span<const Rule> RecurrentRules() { return kRules; }

}  // namespace rondo::onnx::causal
