#include "server/rpc/http/connection.h"

#include <absl/strings/match.h>

#include <atomic>
#include <optional>
#include <utility>

#include "base/text.h"
#include "server/rpc/calls.h"
#include "server/rpc/held_bytes.h"
#include "server/rpc/http/live_socket.h"
#include "server/rpc/http/routes.h"
#include "server/rpc/http/upload.h"
#include "server/rpc/peer_user.h"

namespace rondo::http {
namespace {

constexpr int64_t kMaxPlainBodyBytes = 64 << 10;
// Larger bodies are parsed by a worker.
constexpr int64_t kMostBytesParsedAtOnce = 64 << 10;
// Between requests. Load balancers expect to be the ones who close.
constexpr int kIdlePatiences = 10;

// A whole body that waits for a worker. It is the first taker's, so that a refusal can free it.
struct WaitingBody {
  std::optional<Upload> Take() {
    return taken.exchange(true) ? std::nullopt : std::optional(std::move(upload));
  }

  Upload upload;
  std::atomic<bool> taken = false;
};

Response Preflight(const RequestHead& request) {
  Response response = Response::Of("{}");
  response.AddHeader("Access-Control-Allow-Methods", "GET, POST");
  response.AddHeader("Access-Control-Allow-Headers",
                     request.header("access-control-request-headers"));
  response.AddHeader("Access-Control-Max-Age", "600");
  return response;
}

class Connection final : public Session, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Sessions& sessions, std::shared_ptr<void> lease, Socket socket)
      : Session(sessions, std::move(lease), Channel::Open(*sessions.loop, std::move(socket))),
        server_(sessions.server) {}

  void Start() {
    held_ = std::make_unique<HeldBytes>(
        *server_.intake,
        [&loop = *sessions_.loop, weak = weak_from_this()](Error error) {
          loop.Post([weak, error = std::move(error)] {
            if (const std::shared_ptr<Connection> self = weak.lock()) self->Shed(error);
          });
        },
        Intake::Reader::Kind::kUnary,
        server_.regions != nullptr ? PeerUser(channel_->socket().descriptor()) : std::nullopt);
    ReadHead(sessions_.patience);
  }

 private:
  enum class State : uint8_t { kIdle, kHead, kBody, kRunning, kWriting, kOver };

  void Enter(State state) {
    state_ = state;
    deadline_ = Clock::now() + sessions_.patience;
  }

  bool Watch(Clock::time_point now) override {
    if (state_ == State::kIdle && channel_->HasBegun()) Enter(State::kHead);
    const bool late = now > deadline_;
    if (state_ == State::kIdle && (late || sessions_.draining))
      channel_->Interrupt({Code::kUnavailable, ""});
    if ((state_ == State::kHead || state_ == State::kBody) && late) {
      channel_->Interrupt({Code::kDeadlineExceeded,
                           Format("the request is too slow: its headers, and each {} KiB of its "
                                  "body, have {:g} seconds to arrive (--keepalive-seconds)",
                                  kPieceBytes >> 10, Seconds(sessions_.patience).count())});
    }
    if (state_ == State::kWriting && late) channel_->Close();
    if (state_ == State::kRunning && channel_->socket().HasPeerLeft()) *abandoned_ = true;
    return state_ != State::kOver;
  }

  void End() {
    if (channel_) channel_->Close();
    held_.reset();
    state_ = State::kOver;
  }

  void ReadHead(Clock::duration idle_limit) {
    state_ = State::kIdle;
    deadline_ = Clock::now() + idle_limit;
    head_ = {};
    match_ = {};
    cors_.clear();
    body_is_read_ = false;
    channel_->ReadHead([self = shared_from_this()](Result<RequestHead> head) {
      head ? self->Admit(*std::move(head)) : self->FailHead(head.error());
    });
  }

  void FailHead(const Error& error) {
    if (error.code == Code::kCancelled) return End();
    if (error.code == Code::kUnavailable) return Linger();
    const bool large = error.code == Code::kResourceExhausted;
    Respond(Response::Of(error, large ? std::optional(431) : std::nullopt));
  }

  // All that can be refused with no body is refused here.
  void Admit(RequestHead head) {
    head_ = std::move(head);
    body_is_read_ = !head_.has_body;
    // A proxy in front might take the request to end elsewhere.
    if (const std::string_view coding = head_.header("transfer-encoding");
        !coding.empty() && !absl::EqualsIgnoreCase(coding, "chunked")) {
      body_is_read_ = false;
      return Refuse(
          Invalid("the Transfer-Encoding is {}; there is chunked", Quoted(coding)).error());
    }
    Result<std::string> cors = sessions_.origins.Admit(head_);
    if (!cors) return Refuse(cors.error());
    cors_ = *std::move(cors);
    if (head_.method == "OPTIONS") return Respond(Preflight(head_));
    Result<Match> match = FindRoute(head_);
    if (!match) return Refuse(match.error());
    const Route& route = *match->route;
    if (route.method != head_.method && (route.method != "GET" || head_.method != "HEAD")) {
      Response response = Response::Of(Invalid("this path takes {}", route.method).error(), 405);
      response.AddHeader("Allow", route.method);
      return Respond(std::move(response));
    }
    match_ = *std::move(match);
    if (route.kind == Route::Kind::kWebSocket) return Upgrade();
    Result<std::string> caller = route.right ? Caller(*route.right) : "";
    if (!caller) return Refuse(caller.error());
    caller_ = *std::move(caller);
    AdmitBody();
  }

  Result<std::string> Caller(Right right) const {
    if (server_.tokens == nullptr) return channel_->socket().CertificateName();
    return server_.tokens->Admit(BearerToken(head_.header("authorization")), right);
  }

  void Upgrade() {
    if (!head_.asks_for_websocket) {
      Response response =
          Response::Of(Invalid("this path needs a WebSocket of version 13").error(), 426);
      response.AddHeader("Upgrade", "websocket");
      return Respond(std::move(response));
    }
    std::optional<std::string> known;
    if (server_.tokens == nullptr || !BearerToken(head_.header("authorization")).empty()) {
      Result<std::string> caller = Caller(Right::kInfer);
      if (!caller) return Refuse(caller.error());
      known = *std::move(caller);
    }
    const std::string suffix = match_.version.empty() ? "" : "/" + match_.version;
    StartLiveSocket(sessions_, lease_, std::move(channel_), match_.name + suffix, known,
                    head_.header("traceparent"));
    End();
  }

  Route::Kind kind() const { return match_.route ? match_.route->kind : Route::Kind::kPlain; }

  Status CheckBodySize(uint64_t bytes) const {
    const bool infers = kind() == Route::Kind::kInference;
    const int64_t limit = infers ? server_.limits.message_bytes : kMaxPlainBodyBytes;
    if (std::cmp_less_equal(bytes, limit)) return {};
    if (!infers) return Invalid("this path takes a body of {} bytes at most", limit);
    return Fail(Code::kResourceExhausted, "the body has more than {} bytes (--max-message-bytes)",
                limit);
  }

  void AdmitBody() {
    const std::string_view encoding = head_.header("content-encoding");
    const bool compressed = encoding == "gzip" || encoding == "deflate";
    if (compressed ? kind() != Route::Kind::kInference
                   : !encoding.empty() && encoding != "identity") {
      return Refuse(Invalid("the Content-Encoding is {}; inference takes gzip or deflate, and "
                            "other paths take none",
                            Quoted(encoding))
                        .error(),
                    415);
    }
    if (const Status fits = CheckBodySize(head_.content_length.value_or(0)); !fits)
      return Refuse(fits.error(), 413);
    if (!head_.has_body) return Run();
    if (head_.old_version || !absl::EqualsIgnoreCase(head_.header("expect"), "100-continue"))
      return ReadBody();
    Enter(State::kWriting);
    channel_->Write("HTTP/1.1 100 Continue\r\n\r\n",
                    [self = shared_from_this()](const Status& written) {
                      written ? self->ReadBody() : self->End();
                    });
  }

  void ReadBody() {
    Enter(State::kBody);
    const auto take = [this](std::string_view piece) -> Status {
      const size_t before = body_.size();
      RONDO_TRY(CheckBodySize(before + piece.size()));
      RONDO_TRY(body_.Append(piece));
      held_->Add(std::ssize(piece));
      if (body_.size() / kPieceBytes > before / kPieceBytes) Enter(State::kBody);
      return {};
    };
    channel_->ReadBody(take, [self = shared_from_this()](const Status& read) {
      self->body_is_read_ = read.has_value();
      if (read) return self->Run();
      self->held_->Free(std::exchange(self->body_, {}).size());
      read.error().code == Code::kCancelled ? self->End() : self->Refuse(read.error());
    });
  }

  // The intake has no room for this body.
  void Shed(const Error& error) {
    if (state_ == State::kBody) return channel_->Interrupt(error);
    const std::optional<Upload> body = waiting_ ? waiting_->Take() : std::nullopt;
    if (!body) return;
    held_->Free(body->size());
    Refuse(error);
  }

  void Run() {
    state_ = State::kRunning;
    const auto respond = [self = shared_from_this()](Response response) {
      self->sessions_.loop->Post(
          [self, own = std::move(response)] mutable { self->Respond(std::move(own)); });
    };
    const auto exchange = std::make_shared<const Exchange>(
        server_, sessions_.workers, head_, match_.name, match_.version, caller_, held_->peer(),
        [flag = abandoned_] { return flag->load(); }, respond);
    const auto handle = [exchange, handler = match_.route->handle](const Upload& body) {
      const Status begun = handler(exchange, body.view());
      if (!begun) exchange->respond(Response::Of(begun.error()));
    };
    const int64_t size = body_.size();
    const bool plain = head_.header("content-encoding").empty();
    if (size <= kMostBytesParsedAtOnce && plain) {
      held_->Free(size);
      return handle(std::exchange(body_, {}));
    }
    waiting_ = std::make_shared<WaitingBody>(std::exchange(body_, {}));
    EventLoop& workers = plain ? sessions_.workers : sessions_.inflater;
    workers.Post([self = shared_from_this(), waiting = waiting_, size, handle] {
      const Intake::Turn turn(*self->server_.intake, size);
      const std::optional<Upload> body = waiting->Take();
      if (!body) return;
      self->sessions_.loop->Post([self, size] { self->held_->Free(size); });
      handle(*body);
    });
  }

  // For what never reaches a handler.
  void Refuse(const Error& error, std::optional<int> status = std::nullopt) {
    if (kind() != Route::Kind::kPlain) {
      const bool infers = kind() == Route::Kind::kInference;
      NoteFailure(server_.metrics, "", infers ? Method::kInfer : Method::kStream, error);
    }
    Respond(Response::Of(error, status));
  }

  void Respond(Response response) {
    waiting_.reset();
    const bool old =
        sessions_.max_age > Clock::duration() && Clock::now() > opened_ + sessions_.max_age;
    const bool last = old || sessions_.draining || *abandoned_;
    response.headers += cors_;
    writer_ = std::make_unique<ResponseWriter>(std::move(response), head_,
                                               head_.keep_alive && body_is_read_ && !last);
    WriteMore();
  }

  void WriteMore() {
    Enter(State::kWriting);
    channel_->Write(writer_->Next(), [self = shared_from_this()](const Status& written) {
      if (written && !self->writer_->done()) return self->WriteMore();
      const bool goes_on = self->writer_->keep_alive();
      self->writer_.reset();
      if (!written) return self->End();
      goes_on ? self->ReadHead(kIdlePatiences * self->sessions_.patience) : self->Linger();
    });
  }

  ServerContext& server_;
  const Clock::time_point opened_ = Clock::now();
  const std::shared_ptr<std::atomic<bool>> abandoned_ = std::make_shared<std::atomic<bool>>();
  std::unique_ptr<HeldBytes> held_;
  State state_ = State::kIdle;
  Clock::time_point deadline_;

  // Of the present request.
  RequestHead head_;
  Match match_;
  std::string cors_, caller_;
  Upload body_;
  bool body_is_read_ = false;
  std::shared_ptr<WaitingBody> waiting_;
  std::unique_ptr<ResponseWriter> writer_;
};

}  // namespace

void StartConnection(Sessions& sessions, std::shared_ptr<void> lease, Socket socket) {
  const auto connection =
      std::make_shared<Connection>(sessions, std::move(lease), std::move(socket));
  sessions.open.push_back(connection);
  connection->Start();
}

}  // namespace rondo::http
