#include "server/rpc/stream_reactor.h"

#include <spdlog/spdlog.h>

#include <memory>
#include <optional>
#include <utility>

#include "base/text.h"
#include "server/rpc/calls.h"
#include "server/rpc/stream_buffers.h"

namespace rondo {
namespace {

// gRPC runs no reaction on the thread that starts an operation, as a transport must not.
class StreamReactor final : public RawReactor, private Stream::Transport {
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
    reader_.emplace(
        *server.intake, context.peer(), Intake::Reader::Kind::kStream,
        [this](Error error) { stream_->Refuse(std::move(error)); },
        [&context] { context.TryCancel(); });
    stream_->Start();
  }

 private:
  void Read() override { StartRead(&incoming_); }

  void Receive() {
    const Intake::Turn turn =
        reader_ ? reader_->NoteMessage(static_cast<int64_t>(incoming_.Length())) : Intake::Turn();
    stream_->Received(ReadStreamMessage(incoming_, limits_));
  }

  void OnReadDone(bool ok) override {
    if (ok) return Receive();
    // A client's death can fail the read before OnCancel comes.
    if (context_.IsCancelled()) stream_->Cancel();
    stream_->EndInput();
  }

  void Write(std::string_view model, StreamReply& reply) override {
    Count(model, reply);
    outgoing_ = Serialize(reply);
    StartWrite(&outgoing_);
  }

  void OnWriteDone(bool ok) override {
    outgoing_.Clear();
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
    reader_.reset();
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
  std::optional<Intake::Reader> reader_;
  grpc::ByteBuffer incoming_, outgoing_;
  std::shared_ptr<Stream> stream_;
};

}  // namespace

RawReactor* StartStreamReactor(ServerContext& server, const grpc::ServerContextBase& context) {
  return new StreamReactor(server, context);
}

}  // namespace rondo
