// Beast is slow to compile, so only this file has its headers, and it sees one type of stream.
#include "server/rpc/http/channel.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/websocket/stream.hpp>
#include <cctype>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "server/rpc/open_files.h"

namespace rondo::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using beast::error_code;
using std::chrono::steady_clock;

constexpr size_t kLeastBufferBytes = 4 << 10, kMostBufferBytes = 64 << 10;
constexpr int64_t kMaxFields = 128;  // Each is an allocation, far larger than a short line.

std::unexpected<Error> Ended() { return Fail(Code::kCancelled, "the connection has ended"); }

auto Calling(Channel::Then<void> then) {
  return [then = std::move(then)](error_code error, size_t /*bytes*/ = 0) mutable {
    then(error ? Ended() : Status());
  };
}

// NOLINTBEGIN(readability-identifier-naming): Beast chooses these names.

// A socket as Beast needs it.
class AsyncSocket {
 public:
  using executor_type = asio::io_context::executor_type;
  using Handler = std::move_only_function<void(error_code, size_t)>;

  AsyncSocket(asio::io_context& context, Socket given)
      : socket(std::move(given)), watched_(context.get_executor()) {
    error_code error;  // Then each wait fails.
    std::ignore = watched_.assign(socket.descriptor(), error);
  }
  ~AsyncSocket() { close(); }

  executor_type get_executor() { return watched_.get_executor(); }

  void async_read_some(const auto& buffers, auto&& handler) {
    std::span<char> to;
    for (const asio::mutable_buffer buffer : beast::buffers_range_ref(buffers)) {
      if (to.empty()) to = {static_cast<char*>(buffer.data()), buffer.size()};
    }
    Read(to, std::forward<decltype(handler)>(handler));
  }

  // A frame's header and its payload leave in one packet.
  void async_write_some(const auto& buffers, auto&& handler) {
    joined_.resize(std::min(asio::buffer_size(buffers), kMostBufferBytes));
    asio::buffer_copy(asio::buffer(joined_), buffers);
    Write(joined_, std::forward<decltype(handler)>(handler));
  }

  void close() {
    if (std::exchange(closed, true)) return;
    if (watched_.is_open()) watched_.release();
    socket = Socket(Descriptor(), nullptr);
    OpenConnections::Remove();
  }

  friend void beast_close_socket(AsyncSocket& self) { self.close(); }

  // The channel's owner lingers instead.
  friend void async_teardown(beast::role_type /*role*/, AsyncSocket& self, auto&& handler) {
    self.Complete([own = std::forward<decltype(handler)>(handler)](
                      error_code error, size_t /*bytes*/) mutable { own(error); },
                  {}, 0);
  }

  void Read(std::span<char> to, Handler handler) {
    if (to.empty()) return Complete(std::move(handler), {}, 0);
    if (closed || interruption) return Complete(std::move(handler), asio::error::eof, 0);
    const Socket::Step step = socket.Read(to);
    if (step.bytes > 0) last_read = steady_clock::now();
    Continue(step, std::move(handler), [this, to](Handler own) { Read(to, std::move(own)); });
  }

  void Write(std::string_view bytes, Handler handler) {
    if (bytes.empty()) return Complete(std::move(handler), {}, 0);
    if (closed) return Complete(std::move(handler), asio::error::eof, 0);
    const Socket::Step step = socket.Write(bytes);
    if (step.bytes > 0) last_write = steady_clock::now();
    Continue(step, std::move(handler),
             [this, bytes](Handler own) { Write(bytes, std::move(own)); });
  }

  void Complete(Handler handler, error_code error, size_t bytes) {
    asio::post(get_executor(),
               [own = std::move(handler), error, bytes] mutable { own(error, bytes); });
  }

  void CancelWaits() {
    error_code error;
    std::ignore = watched_.cancel(error);
  }

  Socket socket;
  Channel::Time last_read = steady_clock::now(), last_write = last_read;
  std::optional<Error> interruption;  // Reads fail meanwhile.
  bool closed = false;

 private:
  void Continue(Socket::Step step, Handler handler, std::move_only_function<void(Handler)> retry) {
    using enum Socket::Outcome;
    if (step.outcome == kDone) return Complete(std::move(handler), {}, step.bytes);
    if (step.outcome == kEnded) return Complete(std::move(handler), asio::error::eof, 0);
    using Base = asio::posix::descriptor_base;
    watched_.async_wait(
        step.outcome == kNeedsReadable ? Base::wait_read : Base::wait_write,
        [own = std::move(handler), retry = std::move(retry)](error_code error) mutable {
          error ? own(error, 0) : retry(std::move(own));
        });
  }

  asio::posix::basic_stream_descriptor<executor_type> watched_;  // It does not own the socket.
  std::string joined_;
};

// Of a body it keeps a view of the last piece that was parsed.
struct PieceBody {
  using value_type = std::string_view;

  struct reader {
    reader(const auto& /*header*/, value_type& body) : piece(body) {}

    static void init(const auto& /*length*/, error_code& error) { error = {}; }
    size_t put(asio::const_buffer buffer, error_code& error) {
      error = {};
      piece = {static_cast<const char*>(buffer.data()), buffer.size()};
      return piece.size();
    }
    static void finish(error_code& error) { error = {}; }

    value_type& piece;
  };
};

// NOLINTEND(readability-identifier-naming)

using Parser = beast::http::request_parser<PieceBody>;

RequestHead HeadOf(const Parser& parser) {
  const auto& message = parser.get();
  RequestHead head{.method = std::string(message.method_string()),
                   .target = std::string(message.target()),
                   .has_body = !parser.is_done(),
                   .old_version = message.version() < 11,
                   .keep_alive = parser.keep_alive()};
  if (const auto length = parser.content_length()) head.content_length = *length;
  for (const auto& field : message) {
    std::string name(field.name_string());
    for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    std::string& value = head.headers[name];
    value.append(value.empty() ? "" : ", ").append(field.value().data(), field.value().size());
  }
  head.asks_for_websocket = beast::websocket::is_upgrade(message) && !head.has_body &&
                            head.header("sec-websocket-version") == "13" &&
                            head.header("sec-websocket-key").size() == 24 &&
                            !head.header("host").empty();
  return head;
}

class BeastChannel final : public Channel {
 public:
  BeastChannel(EventLoop& loop, Socket socket) : socket_(loop.context(), std::move(socket)) {}

  const Socket& socket() const override { return socket_.socket; }
  Time last_read() const override { return socket_.last_read; }
  Time last_write() const override { return socket_.last_write; }

  void ReadHead(Then<RequestHead> then) override {
    parser_ = std::make_unique<Parser>();
    parser_->header_limit(kMaxHeadBytes);
    parser_->body_limit(std::numeric_limits<uint64_t>::max());
    if (unread_.empty()) buffer_ = std::string(kLeastBufferBytes, '\0');
    take_ = nullptr;
    StartParsing([this, then = std::move(then)](Status read) mutable {
      then(std::move(read).transform([&] { return HeadOf(*parser_); }));
    });
  }

  bool HasBegun() const override { return parser_->got_some() || !unread_.empty(); }

  void ReadBody(std::move_only_function<Status(std::string_view)> take, Then<void> then) override {
    take_ = std::move(take);
    StartParsing(std::move(then));
  }

  void Interrupt(Error error) override {
    socket_.interruption = std::move(error);
    socket_.CancelWaits();
  }

  void Write(std::string_view bytes, Then<void> then) override {
    socket_.Write(bytes,
                  [this, bytes, then = std::move(then)](error_code error, size_t size) mutable {
                    if (error) return then(Ended());
                    size == bytes.size() ? then({}) : Write(bytes.substr(size), std::move(then));
                  });
  }

  void AcceptWebSocket(Then<void> then) override {
    websocket_ = std::make_unique<WebSocket>(socket_);
    websocket_->read_message_max(0);
    websocket_->auto_fragment(false);
    // A client has to wait for the answer. What it has sent before that would be lost.
    if (!unread_.empty()) socket_.close();
    websocket_->async_accept(parser_->get(), Calling(std::move(then)));
  }

  void ReadPiece(Then<Piece> then) override {
    if (std::exchange(filled_, false)) Grow();
    websocket_->async_read_some(asio::buffer(buffer_), [this, then = std::move(then)](
                                                           error_code error, size_t size) mutable {
      if (error) return then(Ended());
      filled_ = size == buffer_.size();
      then(Piece{{buffer_.data(), size}, websocket_->got_text(), websocket_->is_message_done()});
    });
  }

  void WriteMessage(std::string_view bytes, bool text, Then<void> then) override {
    websocket_->text(text);
    websocket_->async_write(asio::buffer(bytes), Calling(std::move(then)));
  }

  void CloseWebSocket(uint16_t code, Then<void> then) override {
    if (!websocket_->is_open())
      return socket_.Complete(Calling(std::move(then)), asio::error::eof, 0);
    websocket_->async_close(code, Calling(std::move(then)));
  }

  void Ping(Then<void> then) override { websocket_->async_ping({}, Calling(std::move(then))); }

  void Linger(Then<void> then) override {
    if (!socket_.closed) socket_.socket.EndOutput();
    Discard(std::move(then));
  }

  void Close() override { socket_.close(); }
  bool closed() const override { return socket_.closed; }

 private:
  using WebSocket = beast::websocket::stream<AsyncSocket&, /*deflateSupported=*/false>;

  void Grow() { buffer_.resize(std::min(2 * buffer_.size(), kMostBufferBytes)); }

  void StartParsing(Then<void> then) {
    socket_.Complete([this, then = std::move(then)](
                         error_code /*error*/, size_t /*size*/) mutable { Parse(std::move(then)); },
                     {}, 0);
  }

  // Within a body, they are a chunk's or the trailers, and the lack of room would mean another try.
  std::unexpected<Error> TooLarge(int64_t limit, std::string_view unit) const {
    return Fail(take_ ? Code::kInvalidArgument : Code::kResourceExhausted,
                "the request's headers have more than {} {}", limit, unit);
  }

  // Returns whether the head, or else the body, is complete.
  Result<bool> ParseUnread() {
    if (std::optional<Error> error = std::exchange(socket_.interruption, std::nullopt))
      return std::unexpected(*std::move(error));
    if (socket_.closed) return Ended();
    while (!(take_ ? parser_->is_done() : parser_->is_header_done())) {
      if (unread_.empty()) return false;
      error_code error;
      unread_.remove_prefix(parser_->put(asio::buffer(unread_), error));
      if (const std::string_view piece = std::exchange(parser_->get().body(), {}); !piece.empty())
        RONDO_TRY(take_(piece));
      if (std::distance(parser_->get().begin(), parser_->get().end()) > kMaxFields) {
        parser_->get().clear();
        return TooLarge(kMaxFields, "lines");
      }
      const bool needs_more = error == beast::http::error::need_more;
      if (needs_more && unread_.size() <= kMaxHeadBytes) return false;
      if (needs_more || error == beast::http::error::header_limit)
        return TooLarge(kMaxHeadBytes, "bytes");
      if (error) return Invalid("the request is not sound HTTP/1.1: {}", error.message());
    }
    return true;
  }

  void Parse(Then<void> then) {
    const Result<bool> complete = ParseUnread();
    if (!complete || *complete) return then(complete.transform([](bool) {}));
    const size_t kept = unread_.size();
    if (kept > 0) std::memmove(buffer_.data(), &unread_.front(), kept);
    if (std::exchange(filled_, false) || kept == buffer_.size()) Grow();
    unread_ = {buffer_.data(), kept};
    socket_.Read(std::span(buffer_).subspan(kept),
                 [this, kept, then = std::move(then)](error_code error, size_t size) mutable {
                   if (error && !socket_.interruption) return then(Ended());
                   unread_ = {buffer_.data(), kept + size};
                   filled_ = unread_.size() == buffer_.size();
                   Parse(std::move(then));
                 });
  }

  void Discard(Then<void> then) {
    socket_.Read(buffer_, [this, then = std::move(then)](error_code error, size_t size) mutable {
      if (error) return then({});
      if (size == buffer_.size()) Grow();
      Discard(std::move(then));
    });
  }

  AsyncSocket socket_;
  std::string buffer_;
  std::string_view unread_;  // In the buffer.
  bool filled_ = false;      // By the last read.
  std::unique_ptr<Parser> parser_;
  std::move_only_function<Status(std::string_view)> take_;  // Null while a head is read.
  std::unique_ptr<WebSocket> websocket_;
};

}  // namespace

std::unique_ptr<Channel> Channel::Open(EventLoop& loop, Socket socket) {
  return std::make_unique<BeastChannel>(loop, std::move(socket));
}

std::string_view ReasonOf(int status) {
  const auto reason = beast::http::obsolete_reason(static_cast<beast::http::status>(status));
  return {reason.data(), reason.size()};
}

}  // namespace rondo::http
