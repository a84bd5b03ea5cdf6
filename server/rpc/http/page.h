// The page's files, which are built into the server.
#pragma once

#include <string_view>

#include "server/rpc/http/response.h"

namespace rondo::http {

Result<Response> PageFile(std::string_view name);

}  // namespace rondo::http
