// Carries one live sequence between a WebSocket and the runtime.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/rpc/http/session.h"

namespace rondo::http {

// On the sessions' thread, for a channel whose last request asks for a WebSocket. It adds itself
// to the sessions. Without a `caller`, the first message has to be a token.
void StartLiveSocket(Sessions& sessions, std::shared_ptr<void> lease,
                     std::unique_ptr<Channel> channel, std::string model,
                     const std::optional<std::string>& caller, std::string_view traceparent);

}  // namespace rondo::http
