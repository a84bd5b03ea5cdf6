#include "server/rpc/unary_call.h"

#include <utility>

namespace rondo {

UnaryCall::UnaryCall(ServerContext& server, grpc::CallbackServerContext& context,
                     std::optional<Labels> labels)
    : server_(server), context_(context), labels_(std::move(labels)) {
  ++server_.calls;
}

UnaryCall* UnaryCall::Start(ServerContext& server, grpc::CallbackServerContext* context,
                            Right right, std::optional<Labels> labels,
                            const std::function<Status(UnaryCall&)>& begin) {
  auto* call = new UnaryCall(server, *context, std::move(labels));
  const Status begun = Admit(server, *context, right).and_then([&](std::string caller) {
    call->caller_ = std::move(caller);
    return begin(*call);
  });
  if (!begun) call->End(begun);
  return call;
}

UnaryCall* UnaryCall::Answer(ServerContext& server, grpc::CallbackServerContext* context,
                             Right right, const std::function<Status(UnaryCall&)>& answer) {
  return Start(server, context, right, std::nullopt, [&](UnaryCall& call) {
    call.End(answer(call));
    return Status();
  });
}

void UnaryCall::End(const Status& status) {
  if (status) return Finish(grpc::Status::OK);
  Error error = status.error();
  if (error.code == Code::kCancelled && context_.deadline() <= std::chrono::system_clock::now()) {
    error.code = Code::kDeadlineExceeded;
  }
  if (labels_) NoteFailure(server_.metrics, labels_->model, labels_->method, error);
  Finish(ToStatus(error));
}

void UnaryCall::End(const Result<Outcome>& outcome) {
  if (outcome && labels_)
    NoteReply(server_.metrics, labels_->model, labels_->method, arrived_, *outcome);
  End(outcome.transform([](auto&) {}));
}

void UnaryCall::OnDone() {
  --server_.calls;
  delete this;
}

}  // namespace rondo
