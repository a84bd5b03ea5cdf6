// A stream's messages from and to gRPC's buffers.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "server/runtime/streams/message.h"

namespace rondo {

// Empties the buffer.
StreamMessage ReadStreamMessage(grpc::ByteBuffer& buffer, const CallLimits& limits);

// Takes the reply's outputs. The buffer points into large ones, and keeps them until it is sent.
grpc::ByteBuffer Serialize(StreamReply& reply);

}  // namespace rondo
