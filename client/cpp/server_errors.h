// The errors in a stream's responses.
#pragma once

#include "base/result.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo {

inline Error FromProto(const v1::Error& error) {
  return {static_cast<Code>(error.code()), error.message()};
}

// Whether the server's gRPC ended the call, as it does once its buffers are full.
inline bool IsShed(const Error& error) {
  return error.message.contains("RST_STREAM with error code 11");
}

// Whether the same message may succeed later.
inline bool IsBusy(const Error& error) {
  return IsShed(error) ||
         (error.code == Code::kResourceExhausted && error.message.contains("retry later"));
}

// Whether a smaller message may succeed.
inline bool IsPastLimit(const Error& error) {
  return error.code == Code::kResourceExhausted && !IsBusy(error);
}

}  // namespace rondo
