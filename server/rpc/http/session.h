// What the listener and its connections know of each other.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "server/rpc/http/channel.h"
#include "server/rpc/http/origins.h"
#include "server/rpc/server_context.h"

namespace rondo::http {

class Session;

// One thread's connections, and what they share. Only that thread may touch the last two.
struct Sessions {
  ServerContext& server;
  const Origins& origins;
  EventLoop& workers;
  // One thread for compressed bodies, whose cost is not known until they have been read.
  EventLoop& inflater;
  Clock::duration patience;  // With a client that is slow or silent.
  Clock::duration max_age;   // Of a connection that takes new requests. Zero for any.
  EventLoop* loop = nullptr;

  std::vector<std::shared_ptr<Session>> open;
  bool draining = false;
};

// A connection, while it speaks one protocol. Only its loop's thread may call it.
class Session {
 public:
  virtual ~Session() = default;

  // Looks at the clock, and at whether the client is still there. Returns whether it goes on.
  bool Tick(Clock::time_point now);

 protected:
  // The listener lasts as long as any `lease` does.
  Session(Sessions& sessions, std::shared_ptr<void> lease, std::unique_ptr<Channel> channel)
      : lease_(std::move(lease)), sessions_(sessions), channel_(std::move(channel)) {}

  // Closes once the client has had all that was written. Nothing is under way.
  void Linger();

  const std::shared_ptr<void> lease_;
  Sessions& sessions_;
  std::unique_ptr<Channel> channel_;  // Null once another session has it.

 private:
  // As Tick, until it lingers.
  virtual bool Watch(Clock::time_point now) = 0;

  enum class Lingering : uint8_t { kNotYet, kNow, kOver };

  Lingering lingering_ = Lingering::kNotYet;
  Clock::time_point lingers_since_;
};

}  // namespace rondo::http
