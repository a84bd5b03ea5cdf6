#include "server/loader/onnx/causal/step_file.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/loader/onnx/causal/time_axes.h"
#include "server/loader/onnx/causal/tracer.h"
#include "server/loader/onnx/causal/windows.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx::causal {
namespace {

// The step for one choice of the axis of time.
struct Step {
  Graph graph;  // Without initializers.
  v1::ModelConfig config;
  bool uses_time = false;  // Whether anything runs along that axis.
  bool batch_first = false;
};

void Declare(Value& value, const std::string& name, const Fact& fact) {
  value.set_name(name);
  Value::TensorType& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(NumberOf(fact.type));
  type.mutable_shape();
  for (const int64_t size : fact.shape) type.mutable_shape()->add_dim()->set_dim_value(size);
}

[[noreturn]] void Refuse(Code code, const std::string& message) {
  throw Blamed{Fail(code, "{}", message).error()};
}

class StepMaker {
 public:
  StepMaker(const Model& file, int64_t memory_bytes)
      : file_(file), writer_(file, memory_bytes), tracer_(file, writer_) {}

  Result<Step> Make(const TimeAxes& axes) && try {
    for (const auto& [input, axis] : std::views::zip(file_.graph().input(), axes))
      RONDO_TRY(AddInput(input, axis));
    AddOutputs(tracer_.Trace(inputs_));
    for (const Fact& input : inputs_) {
      if (input.as<Fixed>()) AddTimeless(input);
    }
    AddStates();
    return std::move(step_);
  } catch (const Blamed& blamed) {
    return std::unexpected(blamed.error);
  } catch (const graph::BuildError& thrown) {
    return Fail(thrown.error.code, "an output {}", thrown.error.message);
  }

 private:
  Status AddInput(const Value& declared, std::optional<int64_t> axis) {
    RONDO_ASSIGN(Port port, PortOf(declared));
    std::ranges::replace(port.shape, kAnySize, 1);
    Fact& input = inputs_.emplace_back(Fixed{port.name}, port.name, port.type, port.shape);
    Declare(*step_.graph.add_input(), port.name, input);
    if (!axis) return {};
    input.kind = Steps{.axis = *axis};
    step_.batch_first |= OpenAxes(declared)[0] < *axis;
    return {};
  }

  // What a step gives of that output.
  Fact Present(const std::string& name, const Fact& output) {
    if (const auto* refused = output.as<Refused>()) throw Blamed{refused->error};
    const std::string what = "output " + Quoted(name);
    if (output.as<Sizes>()) Refuse(Code::kFailedPrecondition, what + " is the number of steps");
    const auto* time = output.as<Steps>();
    if (time == nullptr) return output;
    if (time->known < 0) RefuseLate(*time);
    if (time->extra != 0 || time->outer != 1)
      Refuse(Code::kUnimplemented, what + " does not have one place for each step of the inputs");
    return Narrow(writer_, output, 0);
  }

  void AddOutputs(const Facts& outputs) {
    const auto is_state = [](const Fact& x) { return x.as<Last>() && x.as<Last>()->is_state; };
    const bool has_others = !std::ranges::all_of(outputs, is_state);
    for (const auto& [declared, output] : std::views::zip(file_.graph().output(), outputs)) {
      if (is_state(output) && has_others) continue;
      step_.uses_time |= output.as<Last>() != nullptr;
      AddOutput(declared.name(), Present(declared.name(), output));
    }
  }

  void AddOutput(const std::string& name, const Fact& value) {
    Declare(*step_.graph.add_output(), name, value);
    needed_.push_back(value.name);
    if (name == value.name) return;
    Node& copy = *step_.graph.add_node() = NodeOf("Identity");
    copy.add_input(value.name);
    copy.set_output(0, name);
  }

  void AddState(const std::string& input, const Fact& next) {
    v1::StateConfig& state = *step_.config.add_state();
    state.set_input(input);
    state.set_output(Format("rondo/next/{}", step_.config.state_size() - 1));
    AddOutput(state.output(), next);
  }

  // As a state that stays, an input is zero unless a caller gives it.
  void AddTimeless(const Fact& input) {
    if (tracer_.IsFirstState(input.name)) return AddState(input.name, input);
    step_.config.add_held()->set_input(input.name);
  }

  void AddStates() {
    step_.uses_time |= !writer_.StatesFor(needed_).empty();
    // A model takes sequences only where it has a state.
    if (writer_.StatesFor(needed_).empty()) needed_.push_back(HasHadSteps(writer_, 1).name);
    const std::vector<Writer::State> states = writer_.StatesFor(needed_);
    for (const auto& [index, state] : std::views::enumerate(states)) {
      const std::string name = Format("{}{}", kStatePrefix, index);
      Declare(*step_.graph.add_input(), name, state.input);
      Node& copy = *step_.graph.add_node() = NodeOf("Identity");
      copy.add_input(name);
      copy.set_output(0, state.input.name);
      AddState(name, {Fixed(), state.next, state.input.type, state.input.shape});
    }
    std::move(writer_).Finish(needed_, step_.graph);
  }

  static constexpr std::string_view kStatePrefix = "rondo/state/";

  const Model& file_;
  Writer writer_;
  Tracer tracer_;
  Facts inputs_;
  std::vector<std::string> needed_;
  Step step_;
};

// Time is the axis that something runs along. A batch would pass every rule, and prove nothing.
Result<Step> ChooseStep(const Model& file, int64_t memory_bytes) {
  std::vector<Step> along, across;
  std::optional<Error> refusal;
  for (const TimeAxes& axes : PossibleTimeAxes(file.graph())) {
    if (Result<Step> step = StepMaker(file, memory_bytes).Make(axes)) {
      (step->uses_time ? along : across).push_back(*std::move(step));
    } else if (!refusal || step.error().code == Code::kFailedPrecondition ||
               refusal->code != Code::kFailedPrecondition) {
      refusal = step.error();
    }
  }
  if (along.size() == 1) return std::move(along[0]);
  if (!along.empty())
    return Invalid("it is causal along several open axes; fix the size of all but time");
  if (refusal) return std::unexpected(*std::move(refusal));
  if (across.size() < 2)
    return Fail(Code::kNotFound,
                "nothing runs along an open axis of its inputs; export it with its steps open");
  // Each step stands alone. An input that lacks one of the axes has the batch.
  const auto held = [](const Step& step) { return step.config.held_size(); };
  Step step = std::move(*std::ranges::max_element(across, {}, held));
  step.batch_first = false;
  return step;
}

}  // namespace

Result<StepFile> MakeStepFile(Model file, int64_t memory_bytes) {
  RONDO_ASSIGN(Step step, ChooseStep(file, memory_bytes));
  Graph& graph = *file.mutable_graph();
  *graph.mutable_node() = std::move(*step.graph.mutable_node());
  *graph.mutable_input() = std::move(*step.graph.mutable_input());
  *graph.mutable_output() = std::move(*step.graph.mutable_output());
  graph.clear_value_info();
  file.clear_training_info();
  return StepFile{std::move(file), std::move(step.config), step.uses_time, step.batch_first};
}

}  // namespace rondo::onnx::causal
