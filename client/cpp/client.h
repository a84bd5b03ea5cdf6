// Calls a Rondo server. Tensors are named and shaped as proto/rondo/v1/rondo.proto says.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "client/cpp/access.h"
#include "client/cpp/inputs.h"
#include "client/cpp/sequence.h"
#include "client/cpp/stream.h"
#include "client/cpp/trace_scope.h"
#include "client/cpp/trainer.h"
#include "proto/address.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo {

class Connections;
struct Connection;
class SequenceBatchers;

// What a server has kept of a forward pass, for one Backward.
struct Tape {
  std::string model, handle;
  std::shared_ptr<const Connection> connection;  // To the replica that holds it.
};

struct ForwardOptions {
  bool keep_tape = false;
};

struct InferOptions {
  bool keep_tape = false;
  bool next_states = false;  // Also gives each state's next value, under its output's name.
};

struct ForwardReply {
  Tensor y;
  std::optional<Tensor> hn, cn;  // A graph model has neither, and only an LSTM has cn.
  v1::Execution execution;
  std::optional<Tape> tape;  // Where one was asked for, and the server could keep it.
};

struct InferReply {
  NamedTensors outputs;
  v1::Execution execution;
  std::optional<Tape> tape;  // As in ForwardReply.
};

struct BackwardReply {
  NamedTensors gradients;
  v1::Execution execution;
};

// Any number of threads may share one. It connects on first use, and again after a failure. Errors
// carry the server's code and message. A model is named as "speech", or as "speech/2" for one
// version.
class Client {
 public:
  struct Options {
    std::optional<std::chrono::duration<double>> timeout;  // Of each call but a stream.
    int streams_per_connection = 16;  // At most. Each connection chooses its replica anew.
    Access access;
    // Whether to use shared memory where the server is on this host and allows it.
    bool shared_memory = true;
  };

  // HOST:PORT, or several with commas between them. A host's name may stand for many replicas.
  explicit Client(std::string_view addresses = kDefaultAddress);
  Client(std::string_view addresses, const Options& options);

  Result<ForwardReply> Forward(std::string_view model, const Inputs& inputs,
                               const ForwardOptions& options = {}) const;

  // `wanted` names the gradients to return. Empty means all.
  Result<BackwardReply> Backward(std::string_view model, const Inputs& inputs,
                                 const OutputGradients& gradients,
                                 const std::vector<std::string>& wanted = {}) const;
  // The same by the model's own names. It gives "grad." before the name of each input and weight.
  Result<BackwardReply> Backward(std::string_view model, const NamedViews& inputs,
                                 const NamedViews& output_gradients,
                                 const std::vector<std::string>& wanted = {}) const;
  // With a tape of Forward, or of Infer, in place of the inputs. Where the tape or its replica is
  // gone, these fail with kNotFound; send the inputs again then.
  Result<BackwardReply> Backward(const Tape& tape, const OutputGradients& gradients,
                                 const std::vector<std::string>& wanted = {}) const;
  Result<BackwardReply> Backward(const Tape& tape, const NamedViews& output_gradients,
                                 const std::vector<std::string>& wanted = {}) const;

  // One call of any model, with tensors under its own names and in its own shapes.
  Result<NamedTensors> Infer(std::string_view model, const NamedTensors& inputs) const;
  Result<InferReply> Infer(std::string_view model, const NamedViews& inputs,
                           const InferOptions& options) const;

  // It connects at its first request, and may outlive the client.
  Stream OpenStream(std::string_view model, const StreamOptions& options = {}) const;
  // One caller's own sequence. Feeds of many that are pending together share a message. It may
  // outlive the client.
  Result<Sequence> OpenSequence(std::string_view model, const SequenceOptions& options = {}) const;

  // It begins with the weights of the main version, or of the named one.
  Result<Trainer> CreateTrainer(std::string_view model, const Optimizer& optimizer,
                                const TrainerOptions& options = {}) const;
  // A new trainer that goes on from the checkpoint, with its settings.
  Result<Trainer> ResumeTrainer(std::string_view model, std::string_view checkpoint) const;
  // Those that live on one host of each address.
  Result<std::vector<Trainer>> ListTrainers() const;

  Result<std::vector<v1::ModelInfo>> ListModels() const;
  // Of the main version, or of the named one. Fails with the reason where that is not served.
  Result<v1::ModelInfo> FindModel(std::string_view name) const;

  // Has one server read its folder of models now.
  Result<v1::ReloadResponse> Reload() const;
  Result<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) const;

 private:
  auto Call(auto method, const auto& request) const;
  Result<BackwardReply> SendBackward(std::string_view model, const auto& inputs,
                                     const auto& gradients,
                                     const std::vector<std::string>& wanted) const;
  Result<BackwardReply> SpendTape(const Tape& tape, const auto& gradients,
                                  const std::vector<std::string>& wanted) const;
  Result<Trainer> StartTrainer(const v1::CreateTrainerRequest& request) const;

  Options options_;
  std::shared_ptr<Connections> connections_;
  std::shared_ptr<SequenceBatchers> batchers_;
};

}  // namespace rondo
