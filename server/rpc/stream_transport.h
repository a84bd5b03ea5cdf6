// What a stream's transports share, whatever carries its messages.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "server/rpc/server_context.h"
#include "server/rpc/tracing.h"

namespace rondo {

// It keeps the metrics, the traces and the log. The context outlives it.
class StreamTransport : public Stream::Transport {
 protected:
  static constexpr std::string_view kStreamMethod = "rondo.v1.RondoService/Stream";

  StreamTransport(ServerContext& server, MethodName method, std::optional<TraceParent> parent = {})
      : server_(server), method_(method), parent_(parent) {}

  ServerContext& server() const { return server_; }

  // Of the messages that have none of their own. No reply is being counted meanwhile.
  void set_parent(const TraceParent& parent) { parent_ = parent; }

  // For each reply, before it is written.
  void Count(std::string_view model, const StreamReply& reply);
  void Finish(std::string_view model, const Status& status) final;

 private:
  // As Finish.
  virtual void End(const Status& status) = 0;

  void CountExpiries(std::string_view model, int64_t count) final;
  void TraceMessage(std::string_view model, const StreamReply& reply) const;

  ServerContext& server_;
  const MethodName method_;
  std::optional<TraceParent> parent_;
  const uint64_t number_ = NewStreamNumber();
};

}  // namespace rondo
