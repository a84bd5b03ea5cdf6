// What a stream's transports share, whatever carries its messages.
#pragma once

#include <string_view>

#include "server/rpc/server_context.h"

namespace rondo {

// It keeps the metrics and the log. The context outlives it.
class StreamTransport : public Stream::Transport {
 protected:
  explicit StreamTransport(ServerContext& server) : server_(server) {}

  ServerContext& server() const { return server_; }

  // For each reply, before it is written.
  void Count(std::string_view model, const StreamReply& reply);
  void Finish(std::string_view model, const Status& status) final;

 private:
  // As Finish.
  virtual void End(const Status& status) = 0;

  void CountExpiries(std::string_view model, int64_t count) final;

  ServerContext& server_;
};

}  // namespace rondo
