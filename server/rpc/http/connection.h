// A connection's requests, one after another.
#pragma once

#include <memory>

#include "server/rpc/http/session.h"

namespace rondo::http {

// On the sessions' thread. It adds itself to them.
void StartConnection(Sessions& sessions, std::shared_ptr<void> lease, Socket socket);

}  // namespace rondo::http
