// Messages from and to gRPC's buffers.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/result.h"

namespace rondo {

using RawReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Whether a message of that size may take so much more memory. A small one always may.
bool HasRoomToRead(int64_t message_bytes, int64_t needed);

// Empties the buffer. It fails where the server has no room for the message, or where that takes
// far more memory than it has bytes.
Status Parse(grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message);
Status Parse(std::string_view bytes, google::protobuf::MessageLite& message);

grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message);
// The buffer points into a large message's tensors, and keeps that until it has been sent.
grpc::ByteBuffer Serialize(const std::shared_ptr<const google::protobuf::MessageLite>& message);

}  // namespace rondo
