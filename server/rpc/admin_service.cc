#include "server/rpc/admin_service.h"

#include "rondo/v1/rondo.grpc.pb.h"
#include "server/rpc/explain.h"
#include "server/rpc/model_info.h"
#include "server/rpc/unary_call.h"
#include "server/runtime/reply_pool.h"

namespace rondo {
namespace {

class AdminService final : public v1::AdminService::CallbackService {
 public:
  explicit AdminService(ServerContext& server) : server_(server) {}

  grpc::ServerUnaryReactor* Reload(grpc::CallbackServerContext* context,
                                   const v1::ReloadRequest* /*request*/,
                                   v1::ReloadResponse* response) override {
    return Post(context, [=, this] { return ReloadNow(*response); });
  }

  grpc::ServerUnaryReactor* Explain(grpc::CallbackServerContext* context,
                                    const v1::ExplainRequest* request,
                                    v1::ExplainResponse* response) override {
    return Post(context, [=, this] { return ExplainModel(server_, *request, *response); });
  }

 private:
  // Has the worker answer, after any calls before it.
  grpc::ServerUnaryReactor* Post(grpc::CallbackServerContext* context, const auto& answer) {
    return UnaryCall::Start(server_, context, Right::kAdmin, std::nullopt, [&](UnaryCall& call) {
      worker_.Post(
          [&call, answer] { call.End(call.cancelled() ? Abandoned() : WithinMemory(answer)); });
      return Status();
    });
  }

  Status ReloadNow(v1::ReloadResponse& response) const {
    RONDO_ASSIGN(const std::vector<std::string> problems, server_.storage.reload());
    response.mutable_problems()->Assign(problems.begin(), problems.end());
    DescribeModels(server_.runtime, *response.mutable_models());
    return {};
  }

  ServerContext& server_;
  ReplyPool worker_{1};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(ServerContext& server) {
  return std::make_unique<AdminService>(server);
}

}  // namespace rondo
