// What the server answers, and its bytes on the wire.
#pragma once

#include <cstddef>
#include <generator>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "server/rpc/http/request_head.h"

namespace rondo::http {

// A body is made as the socket takes it, in pieces of about this size at most. So a large one
// needs no memory of its own, and other connections have their turns in between.
inline constexpr size_t kPieceBytes = 64 << 10;
using Pieces = std::generator<std::string_view>;

struct Response {
  static Response Of(std::string body, int status = 200);
  // Without a status, it has the one that suits the error.
  static Response Of(const Error& error, std::optional<int> status = std::nullopt);

  void AddHeader(std::string_view name, std::string_view value);

  Pieces body;                 // Never assign to it: in GCC 14 that crashes.
  std::optional<size_t> size;  // Where it is known beforehand.
  int status = 200;
  std::string_view type = "application/json";
  std::string headers;
};

class ResponseWriter {
 public:
  ResponseWriter(Response response, const RequestHead& request, bool keep_alive);

  // The bytes last until the next call. There may be none.
  std::string_view Next();
  bool done() const { return done_; }
  // Whether another request may follow, once it is done.
  bool keep_alive() const { return keep_alive_; }

 private:
  std::string Head();

  Response response_;
  std::ranges::iterator_t<Pieces> next_;
  const bool old_version_, has_body_;
  bool keep_alive_, begun_ = false, chunked_ = false, done_ = false;
  std::string bytes_;
};

}  // namespace rondo::http
