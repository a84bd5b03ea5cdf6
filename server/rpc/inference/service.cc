#include "server/rpc/inference/service.h"

#include <deque>
#include <optional>
#include <utility>

#include "inference/inference.pb.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/inference/descriptions.h"
#include "server/rpc/inference/inference.h"
#include "server/rpc/inference/shared_memory.h"
#include "server/rpc/tracing.h"

namespace rondo {
namespace {

using namespace inference;  // NOLINT(google-build-using-namespace): its messages are the subject.

constexpr MethodName kStreamInfer{"inference.GRPCInferenceService/ModelStreamInfer", "grpc"};

// Answers each request as soon as it has run, and deletes itself when its call is done.
class InferReactor final : public RawReactor, private DuplexCall {
 public:
  InferReactor(ServerContext& server, grpc::CallbackServerContext& context,
               const Result<std::string>& caller)
      : server_(server),
        caller_(caller.value_or("")),
        peer_(context.peer()),
        parent_(ParentOf(context)) {
    reader_.emplace(*server.intake, peer_, Intake::Reader::Kind::kStream,
                    [this](Error error) { Refuse(std::move(error)); });
    caller ? Start() : Update([&] { Abort(caller.error()); });
  }

 private:
  struct Item {
    ModelInferRequest request;
    ModelStreamInferResponse response;
    std::shared_ptr<QueueBytes::Lease> lease;
    int64_t bytes = 0;
  };

  Held held() const override { return {items_, bytes_}; }
  bool HasReply() const override { return !answered_.empty(); }
  void WriteReply() override {
    outgoing_ = Serialize(ModelStreamInferResponse(std::move(answered_.front()->response)));
    StartWrite(&outgoing_);
  }
  void End(const Status& status) override {
    Finish(status ? grpc::Status::OK : ToStatus(status.error()));
  }

  void ReadRequest() override { StartRead(&incoming_); }

  void PopReply() override {
    bytes_ -= answered_.front()->bytes;
    --items_;
    --server_.calls;
    answered_.pop_front();
    outgoing_.Clear();
  }

  // The next read begins only after this request has its place, so that a sequence keeps its order.
  void OnReadDone(bool ok) override {
    if (!ok) return EndInput();
    const auto item = std::make_shared<Item>();
    item->bytes = static_cast<int64_t>(incoming_.Length());
    const Intake::Turn turn = reader_ ? reader_->NoteMessage(item->bytes) : Intake::Turn();
    // Without its id, no reply could say which request is refused.
    if (const Status parsed = Parse(incoming_, item->request); !parsed)
      return Refuse(parsed.error());
    item->bytes += SharedInputBytes(item->request);
    bool taken = false;
    Update([&] {
      taken = open();
      if (!taken) return;
      bytes_ += item->bytes;
      ++items_;
      ++server_.calls;
    });
    if (!taken) return;
    Infer(
        server_, caller_, peer_, item->request, *item->response.mutable_infer_response(),
        [this] { return aborted(); },
        [this, item, arrived = Clock::now()](const Result<Outcome>& outcome) {
          Answer(item, arrived, outcome);
        });
    Update([&] { NoteRead(); });
  }

  void Answer(const std::shared_ptr<Item>& item, Clock::time_point arrived,
              const Result<Outcome>& outcome) {
    const std::string& model = item->request.model_name();
    const std::optional<int64_t> version = VersionOf(item->response.infer_response());
    if (outcome) {
      item->lease = outcome->lease;
      NoteReply(server_.metrics, model, Method::kInfer, arrived, *outcome, version);
    } else {
      NoteFailure(server_.metrics, model, Method::kInfer, outcome.error(), version);
      item->response.set_error_message(outcome.error().message);
    }
    (*item->response.mutable_infer_response()->mutable_parameters())["triton_final_response"]
        .set_bool_param(true);
    const auto bytes = static_cast<int64_t>(item->response.ByteSizeLong());
    TraceRequest(item->request, arrived, outcome);
    Update([&] {
      item->bytes += bytes;
      bytes_ += bytes;
      answered_.push_back(item);
    });
  }

  void TraceRequest(const ModelInferRequest& request, Clock::time_point arrived,
                    const Result<Outcome>& outcome) const {
    const Seconds duration = Clock::now() - arrived;
    if (!Wants(server_.tracer, duration)) return;
    const auto found = request.parameters().find("traceparent");
    const std::string_view own =
        found == request.parameters().end() ? std::string_view() : found->second.string_param();
    Trace(*server_.tracer, {kStreamInfer,
                            request.model_name(),
                            arrived,
                            duration,
                            outcome ? &*outcome : nullptr,
                            outcome ? nullptr : &outcome.error(),
                            parent_,
                            {&own, 1},
                            number_});
  }

  void OnWriteDone(bool ok) override {
    if (!ok) Cancel();
    Written();
  }

  void OnCancel() override { Cancel(); }

  void OnDone() override {
    reader_.reset();
    AwaitUpdate();  // Whoever ended the call may still be in one.
    delete this;
  }

  ServerContext& server_;
  const std::string caller_, peer_;
  const std::optional<TraceParent> parent_;
  const uint64_t number_ = NewStreamNumber();
  std::optional<Intake::Reader> reader_;
  grpc::ByteBuffer incoming_;

  // The call's lock guards all below.
  grpc::ByteBuffer outgoing_;
  std::deque<std::shared_ptr<Item>> answered_;
  size_t items_ = 0;
  int64_t bytes_ = 0;
};

class InferenceService final : public GuardedService {
 public:
  explicit InferenceService(ServerContext& server)
      : GuardedService(server, "inference.GRPCInferenceService") {
    using Self = InferenceService;
    // Like gRPC's health checks, these two need no token.
    Add("ServerLive", &Self::ServerLive, std::nullopt);
    Add("ServerReady", &Self::ServerReady, std::nullopt);
    Add("ModelReady", &Self::Tell<ModelReadyRequest, ModelReadyResponse>, Right::kAny);
    Add("ServerMetadata", &Self::Tell<ServerMetadataRequest, ServerMetadataResponse>, Right::kAny);
    Add("ModelMetadata", &Self::Tell<ModelMetadataRequest, ModelMetadataResponse>, Right::kAny);
    Add("ModelConfig", &Self::Tell<ModelConfigRequest, ModelConfigResponse>, Right::kAny);
    Add("ModelStatistics", &Self::Tell<ModelStatisticsRequest, ModelStatisticsResponse>,
        Right::kAny);
    Add("RepositoryIndex", &Self::Tell<RepositoryIndexRequest, RepositoryIndexResponse>,
        Right::kAny);
    Add("SystemSharedMemoryRegister",
        &Self::Share<SystemSharedMemoryRegisterRequest, SystemSharedMemoryRegisterResponse>,
        Right::kInfer);
    Add("SystemSharedMemoryStatus",
        &Self::Share<SystemSharedMemoryStatusRequest, SystemSharedMemoryStatusResponse>,
        Right::kInfer);
    Add("SystemSharedMemoryUnregister",
        &Self::Share<SystemSharedMemoryUnregisterRequest, SystemSharedMemoryUnregisterResponse>,
        Right::kInfer);
    Add("CudaSharedMemoryUnregister", &Self::CudaSharedMemoryUnregister, Right::kInfer);
    Add("ModelInfer", &Self::ModelInfer, Right::kInfer, Method::kInfer);
    AddStream("ModelStreamInfer", [&server](auto* context) {
      return new InferReactor(server, *context, Admit(server, *context, Right::kInfer));
    });
  }

 private:
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): Add takes a member.
  Status ServerLive(UnaryCall& call, const ServerLiveRequest& /*request*/,
                    ServerLiveResponse& response) {
    response.set_live(true);
    call.End(Status());
    return {};
  }

  Status ServerReady(UnaryCall& call, const ServerReadyRequest& /*request*/,
                     ServerReadyResponse& response) {
    response.set_ready(server().serving);
    call.End(Status());
    return {};
  }

  template <typename Request, typename Response>
  Status Tell(UnaryCall& call, const Request& request, Response& response) {
    call.End(Describe(server(), request, response));
    return {};
  }

  template <typename Request, typename Response>
  Status Share(UnaryCall& call, const Request& request, Response& response) {
    RONDO_ASSIGN(const LocalClient client,
                 AdmitToSharedMemory(server(), call.caller(), call.peer()));
    call.End(Answer(*server().regions, client, request, response));
    return {};
  }

  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): Add takes a member.
  Status CudaSharedMemoryUnregister(UnaryCall& call,
                                    const CudaSharedMemoryUnregisterRequest& /*request*/,
                                    CudaSharedMemoryUnregisterResponse& /*response*/) {
    call.End(Status());
    return {};
  }

  Status ModelInfer(UnaryCall& call, const ModelInferRequest& request,
                    ModelInferResponse& response) {
    call.set_model(request.model_name());
    Infer(
        server(), call.caller(), call.peer(), request, response,
        [&call] { return call.cancelled(); },
        [&call, &response](const Result<Outcome>& outcome) {
          call.set_version(VersionOf(response));
          call.End(outcome);
        });
    return {};
  }
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(ServerContext& server) {
  return std::make_unique<InferenceService>(server);
}

}  // namespace rondo
