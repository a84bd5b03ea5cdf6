// What each path does.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/rpc/http/event_loop.h"
#include "server/rpc/http/response.h"
#include "server/rpc/server_context.h"

namespace rondo::http {

// A request that has been admitted.
struct Exchange {
  ServerContext& server;
  EventLoop& workers;  // For what would hold up other connections.
  RequestHead head;
  std::string name, version;  // From the path.
  std::string caller;
  std::string peer;  // As the intake knows the connection.
  // Any thread may call these two, and the second once.
  std::function<bool()> abandoned;
  std::function<void(Response)> respond;
};

// An error from it is the response, and otherwise it sees to that itself. The body lasts until it
// returns.
using Handler = Status (*)(const std::shared_ptr<const Exchange>& exchange, std::string_view body);

struct Route {
  enum class Kind : uint8_t { kPlain, kInference, kWebSocket };

  std::string_view method, pattern;
  std::optional<Right> right;  // Absent where it needs no token.
  Handler handle = nullptr;
  Kind kind = Kind::kPlain;
};

struct Match {
  const Route* route = nullptr;  // It has another method where none has the request's.
  std::string name, version;
};

Result<Match> FindRoute(const RequestHead& request);

}  // namespace rondo::http
