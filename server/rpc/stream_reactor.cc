#include "server/rpc/stream_reactor.h"

#include <memory>
#include <optional>
#include <utility>

#include "server/rpc/calls.h"
#include "server/rpc/stream_buffers.h"
#include "server/rpc/stream_transport.h"

namespace rondo {
namespace {

// gRPC runs no reaction on the thread that starts an operation, as a transport must not.
class StreamReactor final : public RawReactor, private StreamTransport {
 public:
  StreamReactor(ServerContext& server, const grpc::ServerContextBase& context)
      : StreamTransport(server, {kStreamMethod, "grpc"}, ParentOf(context)),
        context_(context),
        streams_(server.streams),
        limits_(server.limits) {
    const Result<std::string> caller = Admit(server, context, Right::kInfer);
    if (!caller) {
      StreamTransport::Finish("", std::unexpected(caller.error()));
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

  void End(const Status& status) override {
    ServerBidiReactor::Finish(status ? grpc::Status::OK : ToStatus(status.error()));
  }

  void OnDone() override {
    reader_.reset();
    streams_.Close(stream_);
    delete this;
  }

  const grpc::ServerContextBase& context_;
  Streams& streams_;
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
