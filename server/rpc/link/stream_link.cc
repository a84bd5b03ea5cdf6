#include "server/rpc/link/stream_link.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <future>
#include <memory>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "base/host_memory.h"
#include "proto/link/packets.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/calls.h"
#include "server/rpc/link/linked_stream.h"

namespace rondo {
namespace {

using link::Kind;

constexpr int64_t kStreamBytes = 4 << 10;  // Roughly, before its first message.

class StreamLink final : public LinkedStream::Carrier {
 public:
  StreamLink(ServerContext& server, const std::string& caller, int socket, int doorbell,
             std::span<char> rings)
      : Carrier(rings, link::Side::kServer, doorbell,
                [socket] { send(socket, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }),
        server_(server),
        caller_(caller),
        socket_(socket),
        held_(*server.intake, [this](Error error) {
          Post([this, error = std::move(error)] {
            for (const auto& stream : streams_ | std::views::values) stream->Shed(error);
          });
        }) {}

  // Any thread may call it.
  void Hang() {
    Post([this] { Close(); });
  }

 private:
  bool Take(const link::Piece& piece) override {
    const auto [number, kind, length] = piece.header;
    if (kind == Kind::kOpen) return TakeOpen(piece);
    if (kind == Kind::kPing) return number == 0 && length == 0 && AnswerPing();
    if (number == 0 || number > last_number_) return false;
    const auto found = streams_.find(number);
    LinkedStream* const stream =
        found == streams_.end() || found->second->ended() ? nullptr : found->second.get();
    if (kind == Kind::kMessage) {
      if (stream != nullptr && piece.first() && !stream->BeginRequest(length)) return false;
      if (stream != nullptr) stream->AddToRequest(piece.bytes);
      return true;
    }
    if (length > 0) return false;
    if (kind == Kind::kEndInput) return stream == nullptr || stream->EndInput();
    if (kind == Kind::kCancel && stream != nullptr) stream->Cancel();
    return kind == Kind::kCancel;
  }

  bool TakeOpen(const link::Piece& piece) {
    const uint32_t number = piece.header.stream;
    if (number <= last_number_ || piece.header.length > link::kMaxTokenBytes) return false;
    token_ += piece.bytes;
    if (!piece.last()) return true;
    if (++unfinished_ > link::kMaxStreams) return false;
    last_number_ = number;
    ++server_.calls;
    const auto stream = std::make_shared<LinkedStream>(server_, *this, held_, number);
    streams_.emplace(number, stream);
    stream->Start(Admit(std::exchange(token_, {})));
    return true;
  }

  Result<std::string> Admit(const std::string& token) const {
    if (!HostMemory::HasRoom(kStreamBytes)) return OutOfHostMemory();
    return server_.tokens == nullptr ? caller_ : server_.tokens->Admit(token, Right::kInfer);
  }

  bool AnswerPing() {
    if (!has_backlog()) Write({{.kind = Kind::kPing}});
    return true;
  }

  void Finish(uint32_t number, const Status& status) override {
    v1::Error ending;
    if (!status) {
      ending.set_code(std::to_underlying(status.error().code));
      ending.set_message(ToStatus(status.error()).error_message());
    }
    std::string bytes = ending.SerializeAsString();
    const link::FrameHeader header{number, Kind::kFinish, static_cast<uint32_t>(bytes.size())};
    const auto fill = [this, bytes = std::move(bytes)](char* to) {
      bytes.copy(to, bytes.size());
      --unfinished_;
    };
    const auto written = [&calls = server_.calls] { --calls; };
    if (Write({header, fill, written})) written();
    Post([this, number] { streams_.erase(number); });
  }

  void OnClosed() override {
    shutdown(socket_, SHUT_RDWR);
    for (const auto& stream : streams_ | std::views::values) stream->Cancel();
  }

  bool HasStreams() const override { return !streams_.empty(); }

  ServerContext& server_;
  const std::string& caller_;
  const int socket_;
  HeldBytes held_;
  std::unordered_map<uint32_t, std::shared_ptr<LinkedStream>> streams_;
  uint32_t last_number_ = 0;
  std::string token_;                    // Of an open that has not all come.
  std::atomic<int64_t> unfinished_ = 0;  // As the client counts them.
};

}  // namespace

Status ServeStreams(ServerContext& server, const std::string& caller, const Descriptor& socket,
                    std::span<char> rings) {
  if (!link::Rings::IsSound(rings.size())) {
    return Invalid("the rings need 4096 bytes and twice a power of two from 64 KiB to 64 MiB");
  }
  const Descriptor doorbell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  std::promise<void> destroyed;
  const std::future<void> gone = destroyed.get_future();
  std::shared_ptr<StreamLink> end(
      new StreamLink(server, caller, socket.get(), doorbell.get(), rings),
      [destroyed = std::move(destroyed)](StreamLink* own) mutable {
        delete own;
        destroyed.set_value();
      });
  if (!end->Start()) {
    return Fail(Code::kResourceExhausted, "the server has no thread or file to spare; use gRPC");
  }
  if (link::Send(socket, {&link::kAccepted, 1}, doorbell)) link::Receive(socket);
  std::exchange(end, nullptr)->Hang();
  gone.wait();
  return {};
}

}  // namespace rondo
