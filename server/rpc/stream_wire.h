// A stream's messages from and to their bytes, whatever carries those.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "server/runtime/streams/message.h"

namespace rondo {

// Of a StreamRequest. The result views the bytes, which must not change, and keeps their owner. Its
// `readable` says where they are no such message, or the server has no room for it.
StreamMessage ReadStreamMessage(std::string_view bytes, std::shared_ptr<const void> owner,
                                const CallLimits& limits);

// Of the reply as a StreamResponse.
size_t ResponseSize(const StreamReply& reply);
// Writes just so many bytes, and reads none of them.
void WriteResponse(const StreamReply& reply, char* to);

}  // namespace rondo
