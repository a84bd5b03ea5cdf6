// A trainer's steps, as a server's device takes them.
#include "server/runtime/training/trainer.h"

#include <chrono>
#include <utility>

#include "bench/models/side.h"
#include "files/file.h"
#include "server/loader/onnx/onnx_model.h"
#include "server/model/differentiable.h"
#include "server/model/training/training_runner.h"
#include "server/runtime/training/step_call.h"

namespace rondo::bench {
namespace {

class TrainerSide final : public Side {
 public:
  TrainerSide(std::string path, std::unique_ptr<Backend> backend, DType precision)
      : path_(std::move(path)), backend_(std::move(backend)), precision_(precision) {}

  Status Load(const NamedTensors& /*inputs*/) override {
    constexpr int64_t kRoom = int64_t{1} << 32;
    RONDO_ASSIGN(const std::string bytes, ReadFile(path_));
    RONDO_ASSIGN(model_, BuildOnnxModel(bytes, {}, R"({"graph": true})", {kRoom, kRoom}));
    RONDO_ASSIGN(state_, Trainer::Begin(model_.as_trained(), OptimizerSettings::Of("adamw"), {},
                                        precision_));
    runner_ = MakeGraphTrainer(*backend_, model_.as_trained(), state_);
    return backend_->Finish();
  }

  Result<NamedTensors> Run(const NamedTensors& inputs) override {
    request_ = {.loss = LossSettings()};
    NamedViews& given = request_.request.inputs.emplace();
    for (const auto& [name, tensor] : inputs) {
      if (name == "targets") {
        request_.request.targets = tensor.view();
        if (!IsFloat(tensor.type)) request_.loss = {.kind = Loss::kCrossEntropyOfLogits};
      } else if (name == "quantiles") {
        request_.loss = {.kind = Loss::kQuantile, .quantiles = tensor.view().ToFloats()};
      } else {
        given[name] = tensor.view();
      }
    }
    RONDO_TRY(Step());
    Optimizer moments;
    runner_->parameters().DownloadMoments(moments);
    backend_->pool().TakeRecentPeak();
    RONDO_TRY(Step());
    moments.first_moments["peak_bytes"] =
        Tensor::FromIntegers({1}, std::array{backend_->pool().TakeRecentPeak()});
    return std::move(moments.first_moments);
  }

  Result<double> Time(int64_t calls) override {
    const auto began = std::chrono::steady_clock::now();
    for (int64_t call = 0; call < calls; ++call) RONDO_TRY(Step());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }

 private:
  Status Step() {
    RONDO_ASSIGN(Call call, CheckStepCall(model_.as_trained(), request_, Pass::kBackward, {}, {}));
    TrainStep step{request_.loss, request_.request.targets, state_.optimizer,
                   state_.optimizer.settings.learning_rate, 0};
    RONDO_TRY(runner_->Begin(step, call));
    RONDO_ASSIGN(const bool ready, runner_->Ready(call));
    if (!ready) RONDO_TRY(runner_->Prepare(call, [] { return false; }));
    const std::array<const Call*, 1> calls = {&call};
    Reply reply;
    RunToEnd(runner_->Run(calls, {&reply, 1}));
    ++state_.optimizer.updates;
    RONDO_TRY(backend_->Finish());
    return step.report.skipped || !reply.failed_rows.empty() ? Invalid("a step has changed nothing")
                                                             : Status();
  }

  std::string path_;
  std::unique_ptr<Backend> backend_;
  DType precision_;
  Model model_;
  TrainerState state_;
  std::unique_ptr<TrainingRunner> runner_;
  StepRequest request_;
};

}  // namespace

std::unique_ptr<Side> MakeTrainerSide(const ModelCase& model, std::unique_ptr<Backend> backend,
                                      DType precision) {
  return std::make_unique<TrainerSide>(model.path, std::move(backend), precision);
}

}  // namespace rondo::bench
