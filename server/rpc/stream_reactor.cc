#include "server/rpc/stream_reactor.h"

#include <spdlog/spdlog.h>

#include <memory>
#include <utility>

#include "base/text.h"
#include "server/rpc/calls.h"
#include "server/rpc/messages.h"

namespace rondo {
namespace {

// gRPC runs no reaction on the thread that starts an operation, as a port must not.
class StreamReactor final : public grpc::ServerBidiReactor<v1::StreamRequest, v1::StreamResponse>,
                            private Stream::Port {
 public:
  StreamReactor(ServerContext& server, const grpc::ServerContextBase& context)
      : context_(context),
        streams_(server.streams),
        metrics_(server.metrics),
        limits_(server.limits) {
    const Result<std::string> caller = Admit(server, context, Right::kInfer);
    if (!caller) {
      Finish("", std::unexpected(caller.error()));
      return;
    }
    stream_ = streams_.Open(*this, server.quotas.Of(*caller));
    stream_->Start();
  }

 private:
  void Read() override {
    request_ = std::make_shared<v1::StreamRequest>();
    StartRead(request_.get());
  }

  void OnReadDone(bool ok) override {
    if (ok) return stream_->Received(ReadStreamMessage(std::move(request_), limits_.batch));
    // A client's death can fail the read before OnCancel comes.
    if (context_.IsCancelled()) stream_->Cancel();
    stream_->EndInput();
  }

  void Write(std::string_view model, StreamReply& reply) override {
    Count(model, reply);
    WriteResponse(reply, response_);
    StartWrite(&response_);
  }

  void OnWriteDone(bool ok) override {
    response_ = {};
    if (!ok) stream_->Cancel();
    stream_->Written();
  }

  void OnCancel() override {
    if (stream_) stream_->Cancel();
  }

  void CountExpiries(std::string_view model, int64_t count) override {
    metrics_.RecordExpiries(model, count);
  }

  void Finish(std::string_view model, const Status& status) override {
    // A handover is no failure.
    if (!status && status.error().code != Code::kUnavailable) CountFailure(model, status.error());
    ServerBidiReactor::Finish(status ? grpc::Status::OK : ToStatus(status.error()));
  }

  void OnDone() override {
    streams_.Close(stream_);
    delete this;
  }

  void CountFailure(std::string_view model, const Error& error) {
    NoteFailure(metrics_, model, Method::kStream, error);
  }

  void Count(std::string_view model, const StreamReply& reply) {
    if (!reply.accepted) CountFailure(model, reply.accepted.error());
    for (const auto& [id, error] : reply.errors) metrics_.RecordSequenceError(model, error.code);
    if (!reply.errors.empty()) {
      const Error& first = reply.errors[0].second;
      spdlog::log(first.code == Code::kInternal ? spdlog::level::err : spdlog::level::debug,
                  "{} sequences of {} have an error, the first: {}", reply.errors.size(),
                  Quoted(model), first.message);
    }
    Metrics::MessageStats stats{
        {reply.duration.count(), 0, 0}, reply.chunks, reply.opened, reply.imported, reply.forked};
    if (reply.outcome != nullptr) {
      stats.latency.queue = reply.outcome->queue_time.count();
      stats.latency.compute = reply.outcome->compute_time.count();
    }
    metrics_.RecordStreamMessage(model, stats);
  }

  const grpc::ServerContextBase& context_;
  Streams& streams_;
  Metrics& metrics_;
  const CallLimits& limits_;
  std::shared_ptr<v1::StreamRequest> request_;
  v1::StreamResponse response_;
  std::shared_ptr<Stream> stream_;
};

}  // namespace

grpc::ServerBidiReactor<v1::StreamRequest, v1::StreamResponse>* StartStreamReactor(
    ServerContext& server, const grpc::ServerContextBase& context) {
  return new StreamReactor(server, context);
}

}  // namespace rondo
