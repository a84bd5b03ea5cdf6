// A stream's messages from and to their bytes, whatever carries those.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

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

// The same without the values of large outputs, for a transport that sends those from where they
// are.
struct GappedResponse {
  static constexpr size_t kLeastGap = 8 << 10;

  struct Gap {
    size_t at = 0;            // In `bytes`.
    std::string_view values;  // Of the reply's `y` or `outputs`.
  };

  explicit GappedResponse(const StreamReply& reply);

  std::string bytes;
  std::vector<Gap> gaps;
};

}  // namespace rondo
