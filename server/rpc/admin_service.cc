#include "server/rpc/admin_service.h"

#include "rondo/v1/rondo.grpc.pb.h"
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
    return UnaryCall::Start(server_, context, Right::kAdmin, std::nullopt, [&](UnaryCall& call) {
      worker_.Post([this, &call, response] { call.End(ReloadNow(call, *response)); });
      return Status();
    });
  }

 private:
  Status ReloadNow(const UnaryCall& call, v1::ReloadResponse& response) const {
    if (call.cancelled()) return Fail(Code::kCancelled, "the call was cancelled");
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
