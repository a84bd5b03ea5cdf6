// Which pages a browser may call the server for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "server/rpc/http/request_head.h"

namespace rondo::http {

// A page may call the origin that it came from. But any site can point its own name at this
// server, and so become that origin (DNS rebinding). TLS or tokens defeat that. Without either,
// only an IP address or localhost shows that a page is the server's own.
struct Origins {
  // "*", or SCHEME://HOST with any port, as a browser writes it.
  static bool IsSound(std::string_view origin);

  // Returns the headers that let an allowed page read the response.
  Result<std::string> Admit(const RequestHead& request) const;

  std::vector<std::string> allowed;
  bool has_tls = false, has_tokens = false;
  bool loopback = false;  // Whether the server listens only there.
};

}  // namespace rondo::http
