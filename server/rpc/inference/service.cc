#include "server/rpc/inference/service.h"

#include <atomic>
#include <deque>
#include <utility>

#include "inference/inference.grpc.pb.h"
#include "server/rpc/inference/descriptions.h"
#include "server/rpc/inference/inference.h"
#include "server/rpc/unary_call.h"

namespace rondo {
namespace {

using namespace inference;  // NOLINT(google-build-using-namespace): its messages are the subject.

// Answers each request as soon as it has run, and deletes itself when its call is done.
class InferReactor final
    : public grpc::ServerBidiReactor<ModelInferRequest, ModelStreamInferResponse>,
      private DuplexCall {
 public:
  InferReactor(ServerContext& server, grpc::CallbackServerContext& context,
               const Result<std::string>& caller)
      : server_(server), context_(context), caller_(caller.value_or("")) {
    caller ? Start() : Update([&] { Abort(caller.error()); });
  }

 private:
  struct Item {
    ModelInferRequest request;
    ModelStreamInferResponse response;
    int64_t bytes = 0;
  };

  Held held() const override { return {items_, bytes_}; }
  bool HasReply() const override { return !answered_.empty(); }
  void WriteReply() override { StartWrite(&answered_.front()->response); }
  void End(const Status& status) override {
    Finish(status ? grpc::Status::OK : ToStatus(status.error()));
  }

  void ReadRequest() override {
    incoming_ = std::make_shared<Item>();
    StartRead(&incoming_->request);
  }

  void PopReply() override {
    bytes_ -= answered_.front()->bytes;
    --items_;
    --server_.calls;
    answered_.pop_front();
  }

  // The next read begins only after this request has its place, so that a sequence keeps its order.
  void OnReadDone(bool ok) override {
    if (!ok) return EndInput();
    std::shared_ptr<Item> item;
    Update([&] {
      if (!open()) return;
      item = std::move(incoming_);
      bytes_ += item->bytes = static_cast<int64_t>(item->request.ByteSizeLong());
      ++items_;
      ++server_.calls;
    });
    if (!item) return;
    Infer(
        server_, caller_, item->request, *item->response.mutable_infer_response(),
        [this] { return aborted(); },
        [this, item, arrived = Clock::now()](const Result<Outcome>& outcome) {
          Answer(item, arrived, outcome);
        });
    Update([&] { NoteRead(); });
  }

  void Answer(const std::shared_ptr<Item>& item, Clock::time_point arrived,
              const Result<Outcome>& outcome) {
    const std::string& model = item->request.model_name();
    if (outcome) {
      NoteReply(server_.metrics, model, Method::kInfer, arrived, *outcome);
    } else {
      NoteFailure(server_.metrics, model, Method::kInfer, outcome.error());
      item->response.set_error_message(outcome.error().message);
    }
    (*item->response.mutable_infer_response()->mutable_parameters())["triton_final_response"]
        .set_bool_param(true);
    const auto bytes = static_cast<int64_t>(item->response.ByteSizeLong());
    // Only running shows a reply's size, so the window alone does not bound what is never read.
    if (bytes_ > kWindowBytes + 2 * server_.limits.message_bytes) context_.TryCancel();
    Update([&] {
      item->bytes += bytes;
      bytes_ += bytes;
      answered_.push_back(item);
    });
  }

  void OnWriteDone(bool ok) override {
    if (!ok) Cancel();
    Written();
  }

  void OnCancel() override { Cancel(); }

  void OnDone() override {
    AwaitUpdate();  // Whoever ended the call may still be in one.
    delete this;
  }

  ServerContext& server_;
  grpc::CallbackServerContext& context_;
  const std::string caller_;
  std::atomic<int64_t> bytes_ = 0;

  // The call's lock guards all below.
  std::shared_ptr<Item> incoming_;
  std::deque<std::shared_ptr<Item>> answered_;
  size_t items_ = 0;
};

class InferenceService final : public GRPCInferenceService::CallbackService {
 public:
  using Context = grpc::CallbackServerContext;
  using Reactor = grpc::ServerUnaryReactor;

  explicit InferenceService(ServerContext& server) : server_(server) {}

  // Like gRPC's health checks, these two need no token.
  Reactor* ServerLive(Context* context, const ServerLiveRequest* /*request*/,
                      ServerLiveResponse* response) override {
    response->set_live(true);
    return Succeed(context);
  }
  Reactor* ServerReady(Context* context, const ServerReadyRequest* /*request*/,
                       ServerReadyResponse* response) override {
    response->set_ready(server_.serving);
    return Succeed(context);
  }

  Reactor* ModelReady(Context* context, const ModelReadyRequest* request,
                      ModelReadyResponse* response) override {
    return Tell(context, *request, *response);
  }
  Reactor* ServerMetadata(Context* context, const ServerMetadataRequest* request,
                          ServerMetadataResponse* response) override {
    return Tell(context, *request, *response);
  }
  Reactor* ModelMetadata(Context* context, const ModelMetadataRequest* request,
                         ModelMetadataResponse* response) override {
    return Tell(context, *request, *response);
  }
  Reactor* ModelConfig(Context* context, const ModelConfigRequest* request,
                       ModelConfigResponse* response) override {
    return Tell(context, *request, *response);
  }
  Reactor* ModelStatistics(Context* context, const ModelStatisticsRequest* request,
                           ModelStatisticsResponse* response) override {
    return Tell(context, *request, *response);
  }
  Reactor* RepositoryIndex(Context* context, const RepositoryIndexRequest* request,
                           RepositoryIndexResponse* response) override {
    return Tell(context, *request, *response);
  }

  Reactor* ModelInfer(Context* context, const ModelInferRequest* request,
                      ModelInferResponse* response) override {
    return UnaryCall::Start(server_, context, Right::kInfer,
                            {{request->model_name(), Method::kInfer}}, [&](UnaryCall& call) {
                              Infer(
                                  server_, call.caller(), *request, *response,
                                  [&call] { return call.cancelled(); },
                                  [&call](const Result<Outcome>& outcome) { call.End(outcome); });
                              return Status();
                            });
  }

  grpc::ServerBidiReactor<ModelInferRequest, ModelStreamInferResponse>* ModelStreamInfer(
      Context* context) override {
    return new InferReactor(server_, *context, Admit(server_, *context, Right::kInfer));
  }

 private:
  static Reactor* Succeed(Context* context) {
    Reactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  Reactor* Tell(Context* context, const auto& request, auto& response) {
    return UnaryCall::Answer(server_, context, Right::kAny,
                             [&](UnaryCall&) { return Describe(server_, request, response); });
  }

  ServerContext& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(ServerContext& server) {
  return std::make_unique<InferenceService>(server);
}

}  // namespace rondo
