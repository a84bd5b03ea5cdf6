#pragma once

#include <cstdint>

namespace rondo {

// Of a value from zero up, by one above zero.
constexpr int64_t DivideUp(int64_t value, int64_t by) { return (value + by - 1) / by; }

}  // namespace rondo
