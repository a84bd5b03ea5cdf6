#include "server/loader/pipeline/tensor_plan.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "base/text.h"

namespace rondo::pipeline {
namespace {

constexpr int64_t kMostSize = 1 << 30;

template <typename Work>
auto Blaming(const std::string& origin, const Work& work) try {
  return work();
} catch (graph::BuildError& thrown) {
  thrown.error.message = Format("{}: {}", origin, thrown.error.message);
  throw;
}

// With those of its members.
int64_t CountStages(const v1::ModelConfig& config, Members members) {
  int64_t count = 0;
  for (const v1::StageConfig& stage : config.pipeline()) {
    const auto member = std::ranges::find(members, stage.model(), &Model::name);
    v1::ModelConfig inner;
    if (member != members.end() && (*member)->is_pipeline() &&
        inner.ParseFromString((*member)->config))
      count += CountStages(inner, (*member)->members);
    if (++count > kMostStages)
      Reject("a pipeline has {} stages at most, with those of its members", kMostStages);
  }
  return count;
}

void CheckNames(const google::protobuf::Map<std::string, std::string>& named,
                const std::vector<Port>& ports, std::string_view what) {
  for (const auto& [own, tensor] : named) {
    if (std::ranges::contains(ports, own, &Port::name)) continue;
    const auto quoted = [](const Port& port) { return Quoted(port.name); };
    Reject("it has no {} {}; it has {}", what, Quoted(own),
           Abridged(ports | std::views::transform(quoted)));
  }
}

class Planner {
 public:
  Planner(const v1::ModelConfig& config, Members members) : config_(config), members_(members) {}

  TensorPlan Run() && {
    CountStages(config_, members_);
    for (const v1::InputConfig& input : config_.inputs()) AddInput(input);
    // The controls are inputs, so all have their numbers before any stage is connected.
    std::vector<v1::StageConfig> stages(config_.pipeline().begin(), config_.pipeline().end());
    for (auto [index, stage] : std::views::enumerate(stages)) {
      const std::string origin = Describe(stage, static_cast<int>(index) + 1);
      Blaming(origin, [&] { AddStep(stage, origin); });
    }
    const size_t inputs = tensors_.size();
    for (auto [stage, step] : std::views::zip(stages, plan_.steps))
      Blaming(step.origin, [&] { Connect(stage, step); });
    for (const Port& input : tensors_ | std::views::take(inputs)) {
      if (input.type == DType::kOpaque) Reject("no stage takes its input {}", Quoted(input.name));
      plan_.signature.inputs.push_back(input);
    }
    if (config_.outputs().empty()) Reject(R"(it needs "outputs": the tensors that callers get)");
    for (const std::string& name : config_.outputs()) {
      if (std::ranges::contains(plan_.signature.outputs, name, &Port::name))
        Reject(R"("outputs" has {} twice)", Quoted(name));
      plan_.signature.outputs.push_back(tensors_[plan_.gives.emplace_back(Find(name))]);
    }
    return std::move(plan_);
  }

 private:
  // One with no name cannot be taken.
  void Add(Port tensor) {
    if (!tensor.name.empty() && !numbers_.emplace(tensor.name, tensors_.size()).second)
      Reject("the name {} is taken", Quoted(tensor.name));
    tensors_.push_back(std::move(tensor));
  }

  size_t Find(const std::string& name) const {
    if (const auto found = numbers_.find(name); found != numbers_.end()) return found->second;
    Reject("the tensor {} is no input, and no earlier stage gives it; there are {}", Quoted(name),
           Abridged(numbers_ | std::views::keys | std::views::transform(Quoted)));
  }

  // It gets its type from the first stage that takes it.
  void AddInput(const v1::InputConfig& input) {
    const Shape shape(input.shape().begin(), input.shape().end());
    double values = 1;
    for (const int64_t size : shape) values *= size == kAnySize ? 1 : std::max<double>(size, 0);
    if (values < 1 || values > kMostSize || shape.size() > kMaxRank)
      Reject(
          "its input {} has the shape {}; sizes are above 0, or -1 if open, and make {} values at "
          "most",
          Quoted(input.name()), ShapeText(shape), kMostSize);
    Add({input.name(), DType::kOpaque, shape});
  }

  // It gives the config an input for each control that has none.
  void AddStep(v1::StageConfig& config, const std::string& origin) {
    if (!config.has_model() || !config.name().empty() || !config.takes().empty() ||
        config.has_delay()) {
      Reject(
          R"(in a pipeline of tensors, a stage has "model", "version", "inputs" and "outputs" alone)");
    }
    const auto& member = *std::ranges::find(members_, config.model(), &Model::name);
    TensorStage stage = CallWithTensors(member, config, config.model() + "/");
    const auto own = [&](const std::string& name) { return Format("{}: {}", origin, name); };
    for (TritonInterface::Control control : stage.controls) {
      const std::string name = own(control.port.name);
      if (!config.mutable_inputs()->insert({control.port.name, name}).second) continue;
      control.port.name = name;
      Add(control.port);
      plan_.controls.push_back(std::move(control));
    }
    for (const auto& [index, state] : std::views::enumerate(stage.states)) {
      plan_.signature.states.push_back(state);
      plan_.signature.states.back().name = own(Format("{} {}", index, state.name));
    }
    plan_.weights.insert(stage.weights.begin(), stage.weights.end());
    plan_.steps.emplace_back(std::move(stage), std::vector<size_t>(), origin);
  }

  void Connect(const v1::StageConfig& config, TensorPlan::Step& step) {
    CheckNames(config.inputs(), step.stage.inputs, "input");
    CheckNames(config.outputs(), step.stage.outputs, "output");
    for (const Port& port : step.stage.inputs) {
      const auto given = config.inputs().find(port.name);
      if (given == config.inputs().end()) Reject("its input {} gets no tensor", Quoted(port.name));
      const size_t number = step.takes.emplace_back(Find(given->second));
      Port& tensor = tensors_[number];
      if (tensor.type == DType::kOpaque) Settle(tensor, port);
      if (tensor.type != port.type) {
        Reject("its input {} is {}, and the tensor {} is {}", Quoted(port.name), Name(port.type),
               Quoted(tensor.name), Name(tensor.type));
      }
    }
    for (Port port : step.stage.outputs) {
      const auto named = config.outputs().find(port.name);
      port.name = named == config.outputs().end() ? "" : named->second;
      Add(std::move(port));
    }
  }

  static void Settle(Port& input, const Port& taker) {
    input.type = taker.type;
    if (input.shape.empty()) input.shape = taker.shape;
    if (input.shape.size() != taker.shape.size()) return;
    for (auto [size, needed] : std::views::zip(input.shape, taker.shape))
      size = size == kAnySize ? needed : size;
  }

  const v1::ModelConfig& config_;
  Members members_;
  TensorPlan plan_;
  std::vector<Port> tensors_;
  std::map<std::string, size_t> numbers_;
};

}  // namespace

TensorPlan TensorPlan::Of(const v1::ModelConfig& config, Members members) {
  return Planner(config, members).Run();
}

std::vector<Value> TensorPlan::Build(const Context& context, std::vector<Value> inputs,
                                     std::span<Value> states) const {
  std::vector<Value> values = std::move(inputs);
  const auto value_of = std::views::transform([&](size_t tensor) { return values[tensor]; });
  for (const Step& step : steps) {
    context.b.set_origin(step.origin);
    const std::vector<Value> taken = step.takes | value_of | std::ranges::to<std::vector>();
    const std::span own = states.first(step.stage.states.size());
    std::ranges::copy(Blaming(step.origin, [&] { return step.stage.build(context, taken, own); }),
                      std::back_inserter(values));
    states = states.subspan(own.size());
  }
  return gives | value_of | std::ranges::to<std::vector>();
}

}  // namespace rondo::pipeline
