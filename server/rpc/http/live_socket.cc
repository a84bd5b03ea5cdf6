#include "server/rpc/http/live_socket.h"

#include <algorithm>
#include <utility>

#include "server/rpc/held_bytes.h"
#include "server/rpc/http/live_sequence.h"
#include "server/rpc/http/upload.h"
#include "server/rpc/stream_transport.h"
#include "server/rpc/wire.h"

namespace rondo::http {
namespace {

constexpr int64_t kMaxShortTextBytes = 4 << 10;
// Of the message that opens. Text is parsed on the thread of other connections too.
constexpr int64_t kMaxTextBytes = 16 << 20;
constexpr uint16_t kNormal = 1000, kRefused = 1008, kRestarting = 1012;

// The stream calls Read, Write and End on any thread. They only post to the loop.
class LiveSocket final : public Session,
                         public std::enable_shared_from_this<LiveSocket>,
                         private StreamTransport {
 public:
  LiveSocket(Sessions& sessions, std::shared_ptr<void> lease, std::unique_ptr<Channel> channel,
             std::string model, std::optional<TraceParent> parent)
      : Session(sessions, std::move(lease), std::move(channel)),
        StreamTransport(sessions.server, {"GET /v1/models/{model}/stream", "websocket"}, parent),
        sequence_(std::move(model), sessions.server.limits) {}

  void Start(const std::optional<std::string>& caller) {
    held_ = std::make_unique<HeldBytes>(
        *server().intake, [&loop = *sessions_.loop, weak = weak_from_this()](Error error) {
          loop.Post([weak, error = std::move(error)] {
            if (const std::shared_ptr<LiveSocket> self = weak.lock()) self->Refuse(error);
          });
        });
    channel_->AcceptWebSocket([self = shared_from_this(), caller](const Status& accepted) {
      if (!accepted) {
        self->channel_->Close();
        self->state_ = State::kOver;
        return;
      }
      self->state_ = State::kAwaitingToken;
      caller ? self->OpenStream(*caller) : self->ReadMore();
    });
  }

 private:
  // While it is finishing, it reads no more, and the stream writes what it still has.
  enum class State : uint8_t { kAccepting, kAwaitingToken, kLive, kFinishing, kClosing, kOver };

  void Post(auto task) {
    sessions_.loop->Post([self = shared_from_this(), task = std::move(task)] { task(); });
  }

  void Read() override {
    Post([this] {
      wants_message_ = true;
      ReadMore();
    });
  }

  void Write(std::string_view model, StreamReply& reply) override {
    Post([this, model, &reply] { Send(model, reply); });
  }

  void End(const Status& status) override {
    Post([this, status] {
      if (stream_) server().streams.Close(std::exchange(stream_, nullptr));
      if (failure_) return Close(std::unexpected(*failure_));
      Close(sequence_.has_ended() && !sequence_.awaits_replies() ? Status() : status);
    });
  }

  bool Watch(Clock::time_point now) override {
    const Clock::duration patience = sessions_.patience;
    const bool late = now > since_ + patience;
    if (state_ == State::kAwaitingToken && sessions_.draining)
      Refuse({Code::kUnavailable, "the server is shutting down; connect to another"});
    if (state_ == State::kAwaitingToken && late) Refuse(NeedsToken());
    if ((state_ == State::kAccepting || state_ == State::kClosing) && late) channel_->Close();
    if (state_ != State::kLive && state_ != State::kFinishing) return state_ != State::kOver;
    const Clock::time_point heard = std::max(channel_->last_read(), since_);
    const bool was_pinged = pinged_ > heard;
    const Clock::duration stalled = now - std::max(channel_->last_write(), writing_since_);
    if ((reading_ ? was_pinged && now > pinged_ + patience : channel_->socket().HasPeerLeft()) ||
        (writing_ && stalled > 2 * patience)) {
      Break();
    } else if (reading_ && !was_pinged && now > heard + patience) {
      pinged_ = now;
      if (!std::exchange(pinging_, true))
        channel_->Ping([self = shared_from_this()](const Status&) { self->pinging_ = false; });
    }
    return true;
  }

  static Error NeedsToken() {
    return {Code::kUnauthenticated,
            R"(the server needs a token, in a first message {"op": "token", "token": "..."})"};
  }

  void OpenStream(const std::string& caller) {
    state_ = State::kLive;
    stream_ = server().streams.Open(*this, server().quotas.Of(caller));
    stream_->Start();
  }

  void ReadMore() {
    const bool wanted = state_ == State::kLive && wants_message_ && !sequence_.is_opening();
    if ((!wanted && state_ != State::kAwaitingToken) || std::exchange(reading_, true)) return;
    if (state_ == State::kLive) since_ = Clock::now();
    channel_->ReadPiece([self = shared_from_this()](const Result<Channel::Piece>& piece) {
      self->reading_ = false;
      if (self->state_ == State::kClosing) return self->LingerOnceQuiet();
      if (!piece) return self->Break();
      if (self->state_ == State::kFinishing) return;
      const Status taken = self->Take(*piece);
      taken ? self->ReadMore() : self->Refuse(taken.error());
    });
  }

  Status CheckSize(int64_t bytes, bool text) const {
    if (state_ == State::kAwaitingToken && (!text || bytes > kMaxShortTextBytes))
      return std::unexpected(NeedsToken());
    if (const int64_t limit = server().limits.message_bytes; bytes > limit) {
      return Fail(Code::kResourceExhausted,
                  "a message has more than {} bytes (--max-message-bytes)", limit);
    }
    const int64_t most = sequence_.has_opened() ? kMaxShortTextBytes : kMaxTextBytes;
    if (!text || bytes <= most) return {};
    return Fail(Code::kResourceExhausted, "a text message has more than {} bytes", most);
  }

  Status Take(const Channel::Piece& piece) {
    RONDO_TRY(CheckSize(incoming_.size() + std::ssize(piece.bytes), piece.text));
    if (piece.last && incoming_.size() == 0) return Deliver(piece.bytes, piece.text);
    RONDO_TRY(incoming_.Append(piece.bytes));
    if (!piece.bytes.empty()) held_->Add(std::ssize(piece.bytes));
    if (!piece.last) return {};
    const Upload whole = std::exchange(incoming_, {});
    held_->Free(whole.size());
    return Deliver(whole.view(), piece.text);
  }

  Status Deliver(std::string_view bytes, bool text) {
    if (!HasRoomToRead(std::ssize(bytes), std::ssize(bytes))) return OutOfHostMemory();
    Command command;
    if (text) {
      RONDO_ASSIGN(command, Metered([&] { return Command::Read(bytes); }));
    }
    if (state_ == State::kAwaitingToken) {
      if (command.op != "token" || command.token.empty()) return std::unexpected(NeedsToken());
      RONDO_ASSIGN(const std::string caller, server().tokens->Admit(command.token, Right::kInfer));
      OpenStream(caller);
    }
    if (command.op == "token")
      return std::exchange(has_had_token_, true) ? Invalid("a socket takes one token") : Status();
    if (const auto parent = TraceParent::Parse(command.traceparent); parent && command.op == "open")
      set_parent(*parent);
    RONDO_ASSIGN(StreamMessage message, Metered([&] {
                   return text ? sequence_.Take(std::move(command)) : sequence_.TakeChunk(bytes);
                 }));
    wants_message_ = false;
    stream_->Received(std::move(message));
    if (!sequence_.has_ended()) return {};
    StopReading();
    stream_->EndInput();
    return {};
  }

  void Send(std::string_view model, const StreamReply& reply) {
    if (failure_ || broken_) return stream_->Written();
    Count(model, reply);
    Result<SocketMessage> answer = sequence_.Answer(reply);
    if (!answer) {
      failure_ = std::move(answer).error();
      StopReading();
      stream_->EndInput();
      return stream_->Written();
    }
    WriteMessage(*std::move(answer), [this](const Status& written) {
      if (!written) Break();
      stream_->Written();
    });
    ReadMore();
  }

  void WriteMessage(SocketMessage message, Channel::Then<void> then) {
    outgoing_ = std::move(message.bytes);
    writing_ = true;
    writing_since_ = Clock::now();
    channel_->WriteMessage(
        outgoing_, message.text,
        [self = shared_from_this(), then = std::move(then)](const Status& written) mutable {
          self->writing_ = false;
          std::string().swap(self->outgoing_);
          then(written);
        });
  }

  void StopReading() {
    if (state_ < State::kFinishing) state_ = State::kFinishing;
    held_->Free(std::exchange(incoming_, {}).size());
  }

  // Ends with that error, after the answers to what it has read.
  void Refuse(const Error& error) {
    if (state_ >= State::kFinishing) return;
    StopReading();
    stream_ ? stream_->Refuse(error) : Finish("", std::unexpected(error));
  }

  // The client has closed, or is gone.
  void Break() {
    broken_ = true;
    channel_->Close();
    if (!stream_) return Refuse({Code::kCancelled, "the socket closed before its token came"});
    StopReading();
    sequence_.awaits_replies() ? stream_->Cancel() : stream_->EndInput();
  }

  void Close(const Status& status) {
    StopReading();
    state_ = State::kClosing;
    since_ = Clock::now();
    const auto close = [this](uint16_t code) {
      channel_->CloseWebSocket(code, [self = shared_from_this()](const Status& /*closed*/) {
        self->has_closed_ = true;
        self->LingerOnceQuiet();
      });
    };
    if (status) return close(kNormal);
    const uint16_t code = status.error().code == Code::kUnavailable ? kRestarting : kRefused;
    WriteMessage(SocketMessage::Of(status.error()), [close, code](const Status&) { close(code); });
  }

  void LingerOnceQuiet() {
    if (has_closed_ && !reading_) Linger();
  }

  LiveSequence sequence_;
  std::unique_ptr<HeldBytes> held_;
  std::shared_ptr<Stream> stream_;  // From the token until its end.
  State state_ = State::kAccepting;
  Clock::time_point since_ = Clock::now();  // When it began to wait for the client.
  Clock::time_point writing_since_, pinged_;
  bool wants_message_ = false, reading_ = false, writing_ = false, pinging_ = false;
  bool broken_ = false, has_closed_ = false, has_had_token_ = false;
  std::optional<Error> failure_;  // Of the sequence. Later replies are dropped.
  Upload incoming_;
  std::string outgoing_;
};

}  // namespace

void StartLiveSocket(Sessions& sessions, std::shared_ptr<void> lease,
                     std::unique_ptr<Channel> channel, std::string model,
                     const std::optional<std::string>& caller, std::string_view traceparent) {
  const auto socket =
      std::make_shared<LiveSocket>(sessions, std::move(lease), std::move(channel), std::move(model),
                                   TraceParent::Parse(traceparent));
  sessions.open.push_back(socket);
  socket->Start(caller);
}

}  // namespace rondo::http
