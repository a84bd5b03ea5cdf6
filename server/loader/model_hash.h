// The name by which a snapshot knows its model.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "server/model/bare_stack.h"

namespace rondo {

// SHA-256 of the layers, the precision and the weights in f32, in hexadecimal. How the files spell
// and store those makes no difference. Stored snapshots hold it, so a model's hash never changes.
std::string HashOf(const BareStack& model);

// The same for a model that is these bytes.
std::string HashOfParts(std::span<const std::string_view> parts);

}  // namespace rondo
