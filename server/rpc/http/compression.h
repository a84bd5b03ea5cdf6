// Bodies in gzip or deflate.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/rpc/http/response.h"

namespace rondo::http {

// Of either kind. It stops once it has more than `limit` bytes.
Result<std::string> Decompress(std::string_view bytes, int64_t limit);

// Compresses the response where the request accepts just one of the two, as Triton's clients do
// when they are told to. Browsers and libraries list several by default, and tensors shrink little.
Response CompressedIfAsked(const RequestHead& request, Response response);

}  // namespace rondo::http
