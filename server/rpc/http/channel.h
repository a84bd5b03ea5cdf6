// One connection's HTTP and WebSocket framing, which is Boost.Beast's.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "base/result.h"
#include "server/rpc/http/event_loop.h"
#include "server/rpc/http/request_head.h"
#include "server/rpc/http/socket.h"

namespace rondo::http {

// Only its loop's one thread may call it. One read and one write may be under way. Each calls back
// once, and never before it has returned. The callback keeps the channel's owner alive. A
// connection that has ended gives kCancelled.
class Channel {
 public:
  template <typename T>
  using Then = std::move_only_function<void(Result<T>)>;
  using Time = std::chrono::steady_clock::time_point;

  // A part of a WebSocket's message. Its bytes last until the next read.
  struct Piece {
    std::string_view bytes;
    bool text = false, last = false;
  };

  static constexpr size_t kMaxHeadBytes = 32 << 10;

  // The socket is among the OpenConnections, until Close takes it off.
  static std::unique_ptr<Channel> Open(EventLoop& loop, Socket socket);
  virtual ~Channel() = default;

  virtual const Socket& socket() const = 0;
  virtual Time last_read() const = 0;
  virtual Time last_write() const = 0;

  // One that is too large gives kResourceExhausted.
  virtual void ReadHead(Then<RequestHead> then) = 0;
  // Whether any of that head has come.
  virtual bool HasBegun() const = 0;
  // Gives the body to `take` in pieces, until that fails.
  virtual void ReadBody(std::move_only_function<Status(std::string_view)> take,
                        Then<void> then) = 0;
  // Ends the one of those two reads that is under way with that error. No write is under way.
  virtual void Interrupt(Error error) = 0;
  // The bytes last until the callback. So for a message.
  virtual void Write(std::string_view bytes, Then<void> then) = 0;

  // Answers the last head. From then on the four below take the place of those above.
  virtual void AcceptWebSocket(Then<void> then) = 0;
  virtual void ReadPiece(Then<Piece> then) = 0;
  virtual void WriteMessage(std::string_view bytes, bool text, Then<void> then) = 0;
  // These two may be under way beside a read. This one calls back once the client has closed too.
  virtual void CloseWebSocket(uint16_t code, Then<void> then) = 0;
  virtual void Ping(Then<void> then) = 0;

  // Writes no more, and drops what comes until the client closes. To close with unread bytes would
  // reset the connection, and the client could lose what was written. Nothing else is under way.
  virtual void Linger(Then<void> then) = 0;
  // Whatever is under way fails soon.
  virtual void Close() = 0;
  virtual bool closed() const = 0;
};

// "Not Found" and so on.
std::string_view ReasonOf(int status);

}  // namespace rondo::http
