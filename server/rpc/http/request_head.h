// What a request says before its body.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace rondo::http {

struct RequestHead {
  // Empty where there is none. `name` is in lower case.
  std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }

  std::string method, target;
  // The values of a name that comes again are joined with commas.
  std::map<std::string, std::string, std::less<>> headers;
  std::optional<uint64_t> content_length;
  bool has_body = false;
  bool old_version = false;  // HTTP/1.0
  bool keep_alive = false;
  bool asks_for_websocket = false;  // With a sound handshake.
};

}  // namespace rondo::http
