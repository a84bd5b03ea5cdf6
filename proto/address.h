// Where a client calls, unless told otherwise.
#pragma once

#include <string_view>

namespace rondo {

inline constexpr std::string_view kDefaultAddress = "127.0.0.1:50051";

}  // namespace rondo
