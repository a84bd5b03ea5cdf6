#include "bench/serve/echo.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <print>
#include <string>

#include "proto/translate.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo::bench {
namespace {

class Replies {
 public:
  explicit Replies(const Workload& workload)
      : type_(ParsePrecision(workload.precision).value_or(DType::kF32)) {
    snapshot_.set_format(1);
    snapshot_.set_model(kModel);
    snapshot_.set_model_version(1);
    snapshot_.set_model_hash(std::string(64, '0'));
    snapshot_.set_config(std::string(16, '0'));
    const v1::Tensor state =
        ToProto(Tensor::Zeros(DType::kF32, {workload.layers, workload.hidden}));
    *snapshot_.add_state() = state;
    *snapshot_.add_state() = state;
    execution_.set_model_version(1);
    execution_.set_device("an echo");
    execution_.set_kernel("no kernel");
    execution_.set_batch_size(1);
    // Zeros would take no bytes.
    execution_.set_queue_seconds(1e-9);
    execution_.set_compute_seconds(1e-9);
  }

  void FillY(int64_t steps, v1::Tensor& y) const {
    y.set_type(ToProto(type_));
    y.add_shape(steps);
    y.add_shape(Workload::kOutputs);
    y.mutable_data()->resize(steps * Workload::kOutputs * SizeOf(type_));
  }

  void Fill(const v1::StreamRequest& request, v1::StreamResponse& response) const {
    response.Clear();
    *response.mutable_execution() = execution_;
    const v1::Chunks& chunks = request.chunks();
    if (chunks.has_x())
      FillY(std::reduce(chunks.lengths().begin(), chunks.lengths().end()), *response.mutable_y());
    for (const uint64_t id : request.exports()) {
      v1::SequenceSnapshot& added = *response.add_snapshots();
      added.set_id(id);
      *added.mutable_snapshot() = snapshot_;
      const auto at = static_cast<int>(std::ranges::find(chunks.ids(), id) - chunks.ids().begin());
      if (at < std::min(chunks.positions_size(), chunks.lengths_size()))
        added.mutable_snapshot()->set_position(chunks.positions(at) + chunks.lengths(at));
    }
  }

 private:
  DType type_;
  v1::Snapshot snapshot_;
  v1::Execution execution_;
};

// It reads the next request while it writes a response, and uses both messages again.
class EchoReactor final : public grpc::ServerBidiReactor<v1::StreamRequest, v1::StreamResponse> {
 public:
  explicit EchoReactor(const Replies& replies) : replies_(replies) { StartRead(&request_); }

 private:
  void OnReadDone(bool ok) override { Continue(ok); }
  void OnWriteDone(bool ok) override { Continue(ok); }
  void OnDone() override { delete this; }

  void Continue(bool ok) {
    if (!ok) ended_ = true;
    if (--running_ > 0) return;
    if (ended_) return Finish(grpc::Status::OK);
    replies_.Fill(request_, response_);
    running_ = 2;
    StartWrite(&response_);
    StartRead(&request_);
  }

  const Replies& replies_;
  std::atomic<int> running_ = 1;  // Reads and writes.
  std::atomic<bool> ended_ = false;
  v1::StreamRequest request_;
  v1::StreamResponse response_;
};

class EchoService final : public v1::RondoService::CallbackService {
 public:
  explicit EchoService(const Workload& workload) : replies_(workload) {
    model_.set_name(kModel);
    model_.set_precision(workload.precision);
    model_.set_input_size(workload.inputs);
  }

  grpc::ServerUnaryReactor* ListModels(grpc::CallbackServerContext* context,
                                       const v1::ListModelsRequest* /*request*/,
                                       v1::ListModelsResponse* response) override {
    *response->add_models() = model_;
    return Finished(*context);
  }

  grpc::ServerUnaryReactor* Forward(grpc::CallbackServerContext* context,
                                    const v1::ForwardRequest* /*request*/,
                                    v1::ForwardResponse* response) override {
    replies_.FillY(1, *response->mutable_y());
    return Finished(*context);
  }

  grpc::ServerBidiReactor<v1::StreamRequest, v1::StreamResponse>* Stream(
      grpc::CallbackServerContext* /*context*/) override {
    return new EchoReactor(replies_);
  }

 private:
  static grpc::ServerUnaryReactor* Finished(grpc::CallbackServerContext& context) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  const Replies replies_;
  v1::ModelInfo model_;
};

}  // namespace

void ServeEchoes(const Workload& workload) {
  // As Rondo's server does, it takes the client's keepalive pings.
  constexpr int kShortestPingIntervalMs = 5000;
  EchoService service(workload);
  int port = 0;
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
          .AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                              kShortestPingIntervalMs)
          .RegisterService(&service)
          .BuildAndStart();
  std::println(stderr, "listening on 127.0.0.1:{}", port);
  if (server) server->Wait();
}

}  // namespace rondo::bench
