// Trains a graph.
#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "server/model/differentiable.h"
#include "server/model/gradients/passes.h"
#include "server/model/training/training_runner.h"

namespace rondo {
namespace {

using engine::DeviceTensor;
using std::ranges::elements_of;

int64_t WidthOf(const Shape& shape) { return shape.empty() ? 1 : shape.back(); }

// The output that a step's loss is of.
size_t Scored(const Call& call) {
  const std::vector<bool>& seeded = call.graph_pass->shape.seeded;
  return std::ranges::find(seeded, true) - seeded.begin();
}

// The rows of that output that are no padding.
std::vector<int32_t> RowsOf(const Call& call, const Shape& output) {
  return RowsWithSteps(call, Elements(output) / WidthOf(output) / call.steps / call.batch());
}

// Where each step gives one value, that is the output's last axis.
Shape ShapeForLoss(const Call& call, Shape output) {
  if (!call.leading.empty() && output.size() == call.leading.size()) output.push_back(1);
  return output;
}

class GraphTrainer final : public TrainingRunner {
 public:
  GraphTrainer(Backend& backend, const Model& model, const TrainerState& state)
      : TrainingRunner(backend, state),
        model_(model),
        graph_(*model.differentiable),
        frozen_(state.frozen),
        passes_(backend, model, state.precision, parameters().layout()) {}

  Resumable Load() override { co_return; }
  std::string_view kernel(Pass /*pass*/, int64_t /*batch*/, int64_t /*steps*/) const override {
    return "graph";
  }

  Status Begin(TrainStep& step, Call& call) const override {
    call.train_step = &step;
    GraphPass& pass = *call.graph_pass;
    pass.shape.training = step.key && graph_.trains_otherwise;
    pass.key = step.key.value_or(0);
    if (call.pass == Pass::kForward) return {};
    std::ranges::fill(pass.gradient_names, "");
    pass.shape.wanted.assign(pass.inputs.size(), false);
    for (const std::string& name : graph_.weights | std::views::keys)
      pass.shape.wanted.push_back(!parameters().gradient(name).empty());
    if (!step.loss) return {};
    const auto outputs = std::span(pass.output_names)
                             .first(pass.output_names.size() - model_.signature.states.size());
    const auto found = step.loss->output.empty() && outputs.size() == 1
                           ? outputs.begin()
                           : std::ranges::find(outputs, step.loss->output);
    if (found == outputs.end()) {
      return Invalid("the loss needs to name its output; model {} has {}", Quoted(model_.name),
                     Abridged(outputs | std::views::transform(Quoted)));
    }
    pass.shape.seeded[found - outputs.begin()] = true;
    if (step.targets) call.bytes += std::ssize(step.targets->bytes);
    return {};
  }

  Result<bool> Ready(Call& call) override {
    RONDO_ASSIGN(const bool ready, passes_.Ready(call));
    if (ready) RONDO_TRY(CheckLoss(call));
    return ready;
  }
  Status Prepare(Call& call, const std::function<bool()>& /*abandoned*/) override {
    return passes_.Prepare(call).and_then([&] { return CheckLoss(call); });
  }

  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override {
    const Call& call = *calls[0];
    TrainStep& step = *call.train_step;
    std::unique_ptr<PassRun> run;
    co_yield elements_of(passes_.Forward(call, parameters().weights(), run));
    Buffer losses;
    if (backend().ok() && step.mean) co_yield elements_of(Score(call, *step.mean, *run, losses));
    if (backend().ok() && call.pass == Pass::kBackward)
      co_yield elements_of(passes_.Backward(call, *run));
    if (backend().ok()) co_yield elements_of(passes_.Answer(call, *run, replies[0]));
    if (backend().ok() && call.pass == Pass::kBackward && replies[0].failed_rows.empty())
      Learn(step, *run, losses);
  }

 private:
  Status CheckLoss(const Call& call) const {
    TrainStep& step = *call.train_step;
    if (!step.loss) return {};
    const graph::Port& y =
        static_cast<const CompiledPass&>(*call.preparation).outputs[Scored(call)];
    if (!IsFloat(y.type) || Elements(y.shape) == 0) {
      return Invalid("output {} is {} {}; a loss needs floats", Quoted(y.name), Name(y.type),
                     ShapeText(y.shape));
    }
    const Shape shape = ShapeForLoss(call, y.shape);
    std::optional<TensorView> targets = step.targets;
    if (targets && targets->shape == y.shape && !OfClasses(step.loss->kind)) targets->shape = shape;
    const std::vector<Port>& outputs = model_.signature.outputs;
    const bool probabilities =
        call.graph_pass->shape.as_y
            ? outputs.size() == 1 && graph_.probabilities.contains(outputs[0].name)
            : graph_.probabilities.contains(y.name);
    RONDO_ASSIGN(step.mean, MeanLoss::Check(*step.loss, model_,
                                            {shape, RowsOf(call, shape), probabilities}, targets));
    return {};
  }

  Resumable Score(const Call& call, const MeanLoss& mean, PassRun& run, Buffer& losses) {
    const Shape shape = ShapeForLoss(call, run.compiled->outputs[Scored(call)].shape);
    const Matrix y = run.tasks.output(Scored(call)).AsMatrix(WidthOf(shape));
    const std::optional<TensorView>& given = call.train_step->targets;
    const bool padded = call.tokens < call.steps * call.batch();
    const std::vector<int32_t> rows =
        padded || OfClasses(mean.each) ? RowsOf(call, shape) : std::vector<int32_t>();
    const Buffer order = padded ? backend().Upload(rows) : Buffer();
    const auto unpadded = [&](const Matrix& all, Buffer& holder) -> Matrix {
      if (!padded) return all;
      holder = backend().Allocate(DType::kF32, {order.rows, all.columns});
      backend().Copy(all, holder, {.from_rows = order});
      return holder;
    };
    DeviceTensor uploaded;
    Buffer own_targets, own_y, dy;
    Matrix targets;
    if (given && OfClasses(mean.each)) {
      std::vector<int32_t> classes(rows.size());
      std::ranges::transform(rows, classes.begin(),
                             [&](int32_t row) { return given->IntegerAt(row); });
      targets = own_targets = backend().Upload(classes);
    } else if (given) {
      co_yield elements_of(engine::Upload(backend(), *given, graph::Type::kFloat, uploaded));
      targets = unpadded(uploaded.AsMatrix(mean.target_width(y.columns)), own_targets);
    }
    mean.Score(backend(), unpadded(y, own_y), targets, dy, losses);
    if (padded) {
      Buffer all = backend().Zeros({y.rows, y.columns});
      backend().Copy(dy, all, {.to_rows = order});
      dy = std::move(all);
    }
    run.seed(Scored(call)) = DeviceTensor::Of(std::move(dy));
  }

  // As in PyTorch, a weight that no gradient reaches does not decay either.
  void Learn(TrainStep& step, const PassRun& run, const Matrix& losses) {
    const Matrix& gradients = run.weight_gradients().words;
    parameters().ZeroGradients();
    engine::CopyWords(backend(), gradients, parameters().gradients());
    std::set<std::string> idle;
    for (const auto [name, reached] :
         std::views::zip(graph_.weights | std::views::keys, run.compiled->reached)) {
      if (!reached) idle.insert(name);
    }
    if (!Update(step, losses, idle) || !run.compiled->shape.training) return;
    size_t output = run.compiled->first_part - graph_.updated.size();
    for (const std::string& name : graph_.updated) {
      const Matrix& next = run.tasks.output(output++).words;
      if (!frozen_.contains(name)) engine::CopyWords(backend(), next, parameters().weight(name));
    }
  }

  const Model& model_;
  const Differentiable& graph_;
  const std::set<std::string> frozen_;
  GraphPasses passes_;
};

}  // namespace

std::unique_ptr<TrainingRunner> MakeGraphTrainer(Backend& backend, const Model& model,
                                                 const TrainerState& state) {
  return std::make_unique<GraphTrainer>(backend, model, state);
}

}  // namespace rondo
