// Calls a Rondo server. Tensors are named and shaped as proto/rondo/v1/rondo.proto says.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "client/cpp/access.h"
#include "client/cpp/stream.h"
#include "proto/address.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo {

class Connections;
struct Connection;

struct Inputs {
  TensorView x;
  std::optional<TensorView> lengths, h0, c0;
  // The layout of x and y. Time first is the default, but a batch-first model needs one stated.
  bool batch_first = false, time_first = false;
};

// The loss's gradients at the outputs. Absent means zero.
struct OutputGradients {
  std::optional<TensorView> dy, dhn, dcn;
};

struct ForwardReply {
  Tensor y;
  std::optional<Tensor> hn, cn;  // A graph model has neither, and only an LSTM has cn.
  v1::Execution execution;
};

struct BackwardReply {
  NamedTensors gradients;
  v1::Execution execution;
};

// Any number of threads may share one. It connects on first use, and again after a failure. Errors
// carry the server's code and message.
class Client {
 public:
  struct Options {
    std::optional<std::chrono::duration<double>> timeout;  // Of each call but a stream.
    int streams_per_connection = 16;  // At most. Each connection chooses its replica anew.
    Access access;
  };

  // HOST:PORT, or several with commas between them. A host's name may stand for many replicas.
  explicit Client(std::string_view addresses = kDefaultAddress);
  Client(std::string_view addresses, const Options& options);

  Result<ForwardReply> Forward(std::string_view model, const Inputs& inputs) const;

  // `wanted` names the gradients to return. Empty means all.
  Result<BackwardReply> Backward(std::string_view model, const Inputs& inputs,
                                 const OutputGradients& gradients,
                                 const std::vector<std::string>& wanted = {}) const;

  // One call of any model, with tensors under its own names and in its own shapes.
  Result<NamedTensors> Infer(std::string_view model, const NamedTensors& inputs) const;

  // It connects at its first request, and may outlive the client.
  Stream OpenStream(std::string_view model, const StreamOptions& options = {}) const;

  Result<std::vector<v1::ModelInfo>> ListModels() const;
  // Fails with the server's reason where that model is not served.
  Result<v1::ModelInfo> FindModel(std::string_view name) const;

  // Has one server read its folder of models now.
  Result<v1::ReloadResponse> Reload() const;
  Result<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) const;

 private:
  // Calls `attempt` on one connection after another, until a server answers.
  Status Call(
      const std::function<grpc::Status(const Connection&, grpc::ClientContext&)>& attempt) const;
  template <typename Stub, typename Request, typename Response>
  Result<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                     Response*),
                        const Request& request) const;

  Options options_;
  std::shared_ptr<Connections> connections_;
};

}  // namespace rondo
