// A private copy of a model's weights, which trains on a server. proto/rondo/v1/training.proto
// defines the settings and the losses.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "client/cpp/inputs.h"
#include "proto/translate.h"
#include "rondo/v1/training.pb.h"

namespace rondo {

class Connections;
struct Connection;

// What is absent has the default of its namesake in torch.optim.
struct Optimizer {
  std::string kind;  // "sgd", "adam" or "adamw".
  std::optional<double> learning_rate, momentum, beta1, beta2, epsilon, weight_decay, clip_norm;
};

struct TrainerOptions {
  std::vector<std::string> frozen;  // Tensors or modules, by their names in the model's file.
  std::string precision;            // "f32", "f16" or "bf16". Empty for the model's.
  uint64_t seed = 0;                // Of dropout.
};

struct StepLoss {
  v1::Loss kind = v1::LOSS_UNSPECIFIED;
  std::optional<TensorView> targets;  // All but LOSS_OUTPUT need them.
  std::string output;                 // Which one the loss is of, where a graph has several.
  std::vector<double> quantiles;      // For LOSS_QUANTILE.
  std::optional<double> huber_delta;
};

struct StepOptions {
  bool carry_state = false;             // Begins from the last step's final state.
  std::optional<double> learning_rate;  // For this step alone.
};

struct StepReply {
  int64_t step = 0;
  std::optional<double> loss;  // Before the update.
  double gradient_norm = 0;    // Before clipping.
  bool skipped = false;        // The loss or a gradient was not finite, so the weights stay.
  v1::Execution execution;
};

struct EvaluateOptions {
  bool carry_state = false;  // Reads the carried state, and leaves it as it is.
  bool training = false;     // With the dropout of the next step, for a loss of the caller's own.
};

// One thread at a time may use one, and it may outlive its client. All its calls go to the server
// that holds the weights. They stay there until Delete, whatever becomes of this object.
class Trainer {
 public:
  Trainer(Trainer&&) = default;
  Trainer& operator=(Trainer&&) = default;

  // Its `steps` are those that this object knows of, the skipped ones too.
  const v1::TrainerInfo& info() const { return info_; }
  // For how long a call without an answer is sent again. Publish and Delete are sent once.
  void set_retry_timeout(std::chrono::duration<double> timeout) { retry_timeout_ = timeout; }

  // One update, from a loss or from the gradients at the outputs. A step that was sent is applied
  // once. Where a call ends without an answer, the next one first retries that step, and if it has
  // the same arguments, returns that step's reply.
  Result<StepReply> Step(const Inputs& inputs, const StepLoss& loss,
                         const StepOptions& options = {});
  Result<StepReply> Step(const Inputs& inputs, const OutputGradients& gradients,
                         const StepOptions& options = {});
  // The same by the model's own names.
  Result<StepReply> Step(const NamedViews& inputs, const StepLoss& loss,
                         const StepOptions& options = {});
  Result<StepReply> Step(const NamedViews& inputs, const NamedViews& output_gradients,
                         const StepOptions& options = {});

  // Runs the trainer's weights, and gives the outputs and next states in f32. With `training`, it
  // first retries an unanswered step, so that it sees the weights that the next step will.
  Result<NamedTensors> Forward(const Inputs& inputs, const EvaluateOptions& options = {});
  Result<NamedTensors> Forward(const NamedViews& inputs, const EvaluateOptions& options = {});

  // In f32, by their names in the model's file.
  Result<NamedTensors> Weights();
  // Writes a checkpoint on the server, and returns how many steps it holds.
  Result<int64_t> SaveCheckpoint(std::string_view name);
  // Makes the weights the model's next version, and returns its number once it is served. Where
  // someone else has added a version since this trainer began, it needs `force`.
  Result<int64_t> Publish(bool force = false);
  Status Delete();

 private:
  friend class Client;

  Trainer(std::shared_ptr<Connections> connections, std::shared_ptr<const Connection> connection,
          v1::TrainerInfo info, std::optional<std::chrono::duration<double>> timeout);

  Result<StepReply> TakeStep(v1::StepRequest request, const StepOptions& options);
  Result<StepReply> SendUnanswered();
  Result<NamedTensors> Evaluate(v1::EvaluateRequest request, const EvaluateOptions& options);

  auto Call(auto method, const auto& request);
  auto CallUntilAnswered(auto method, const auto& request, bool* lost = nullptr);

  std::shared_ptr<Connections> connections_;
  std::shared_ptr<const Connection> connection_;
  v1::TrainerInfo info_;
  std::optional<std::chrono::duration<double>> timeout_;
  std::chrono::duration<double> retry_timeout_{10};
  std::optional<v1::StepRequest> unanswered_;
  bool maybe_applied_ = false;  // Whether the server may have taken that step.
};

}  // namespace rondo
