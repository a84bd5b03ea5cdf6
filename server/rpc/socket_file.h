// The file of a Unix socket that the server listens on.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "files/descriptor.h"

namespace rondo {

// The path of "unix:PATH". Absent for any other address.
std::optional<std::string> SocketPath(std::string_view address);

// Frees the path, unless a live socket or another kind of file has it: gRPC would replace even a
// live one. Other servers keep out of its folder while the result lives, so listen before that
// ends.
Result<Descriptor> ClaimSocketPath(const std::string& path);

}  // namespace rondo
