#include "server/rpc/unary_call.h"

#include "server/rpc/tracing.h"

namespace rondo {

UnaryCall::UnaryCall(ServerContext& server, grpc::CallbackServerContext& context,
                     const Handler& handler)
    : server_(server), context_(context), handler_(handler) {
  ++server_.calls;
  Result<std::string> caller = handler.right ? Admit(server, context, *handler.right) : "";
  if (!caller) {
    End(Status(std::unexpect, caller.error()));
    return;
  }
  caller_ = *std::move(caller);
  StartRead(&buffer_);  // gRPC begins it once it has the reactor.
  reader_.emplace(*server.intake, context.peer(), Intake::Reader::Kind::kUnary,
                  [this](Error error) {
                    refused_ = true;
                    End(Status(std::unexpect, std::move(error)));
                  });
}

void UnaryCall::OnReadDone(bool ok) {
  const Intake::Turn turn =
      ok && reader_ ? reader_->NoteMessage(static_cast<int64_t>(buffer_.Length())) : Intake::Turn();
  reader_.reset();
  if (refused_) return;
  if (!ok) return Finish({grpc::INVALID_ARGUMENT, "the call has no request"});
  // The call may end, and let go of these, before `begin` has returned.
  const std::shared_ptr<Message> request(handler_.request.New()), response(handler_.response.New());
  request_ = request;
  response_ = response;
  const Status begun = Parse(buffer_, *request).and_then([&] {
    arrived_ = Clock::now();
    return handler_.begin(*this, *request, *response);
  });
  if (!begun) End(begun);
}

void UnaryCall::End(const Status& status) { End(status, nullptr); }

void UnaryCall::End(const Status& status, const Outcome* outcome) {
  request_.reset();
  const std::shared_ptr<Message> response = std::move(response_);
  if (status) {
    buffer_ = Serialize(response);
    Trace(outcome, nullptr);
    return StartWriteAndFinish(&buffer_, {}, grpc::Status::OK);
  }
  Error error = status.error();
  if (error.code == Code::kCancelled && context_.deadline() <= std::chrono::system_clock::now()) {
    error.code = Code::kDeadlineExceeded;
  }
  if (handler_.method) NoteFailure(server_.metrics, model_, *handler_.method, error, version_);
  Trace(nullptr, &error);
  Finish(ToStatus(error));
}

void UnaryCall::End(const Result<Outcome>& outcome) {
  if (outcome) lease_ = outcome->lease;
  if (outcome && handler_.method)
    NoteReply(server_.metrics, model_, *handler_.method, arrived_, *outcome, version_);
  End(outcome.transform([](auto&) {}), outcome ? &*outcome : nullptr);
}

void UnaryCall::Trace(const Outcome* outcome, const Error* error) const {
  if (!handler_.method || arrived_ == Clock::time_point()) return;  // The latter is refused unread.
  const Seconds duration = Clock::now() - arrived_;
  if (!Wants(server_.tracer, duration)) return;
  rondo::Trace(
      *server_.tracer,
      {{handler_.name, "grpc"}, model_, arrived_, duration, outcome, error, ParentOf(context_)});
}

void UnaryCall::OnDone() {
  --server_.calls;
  delete this;
}

}  // namespace rondo
