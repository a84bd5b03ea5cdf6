// Reads the commonest StreamRequest with no Protobuf message in between, and no copy of its x.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "server/runtime/streams/message.h"

namespace rondo {

// As ReadStreamMessage, for a sound request that has no tensor but x and no imports or forks, and
// each of whose fields comes once and packed. It leaves any other to Protobuf, with its errors.
std::optional<StreamMessage> ReadPlainRequest(std::string_view bytes,
                                              const std::shared_ptr<const void>& owner);

}  // namespace rondo
