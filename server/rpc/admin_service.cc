#include "server/rpc/admin_service.h"

#include "rondo/v1/rondo.pb.h"
#include "server/rpc/explain.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/model_info.h"
#include "server/runtime/reply_pool.h"

namespace rondo {
namespace {

class AdminService final : public GuardedService {
 public:
  explicit AdminService(ServerContext& server) : GuardedService(server, "rondo.v1.AdminService") {
    Add("Reload", &AdminService::Reload, Right::kAdmin);
    Add("Explain", &AdminService::Explain, Right::kAdmin);
  }

 private:
  Status Reload(UnaryCall& call, const v1::ReloadRequest& /*request*/,
                v1::ReloadResponse& response) {
    return Post(call, [&] { return ReloadNow(response); });
  }

  Status Explain(UnaryCall& call, const v1::ExplainRequest& request,
                 v1::ExplainResponse& response) {
    return Post(call, [&] {
      return ExplainModel(server(), request, response, [&] { return call.cancelled(); });
    });
  }

  // Has the worker answer, after any calls before it.
  Status Post(UnaryCall& call, const auto& answer) {
    worker_.Post(
        [&call, answer] { call.End(call.cancelled() ? Abandoned() : WithinMemory(answer)); });
    return {};
  }

  Status ReloadNow(v1::ReloadResponse& response) const {
    RONDO_ASSIGN(const std::vector<std::string> problems, server().storage.reload());
    response.mutable_problems()->Assign(problems.begin(), problems.end());
    DescribeModels(server().runtime, *response.mutable_models());
    return {};
  }

  ReplyPool worker_{1};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(ServerContext& server) {
  return std::make_unique<AdminService>(server);
}

}  // namespace rondo
