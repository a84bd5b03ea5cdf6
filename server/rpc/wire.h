// Messages from and to gRPC's buffers.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <memory>

#include "base/result.h"

namespace rondo {

using RawReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Empties the buffer. It fails where the server has no room for the message, or where that takes
// far more memory than it has bytes.
Status Parse(grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message);

grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message);
// The buffer points into a large message's tensors, and keeps that until it has been sent.
grpc::ByteBuffer Serialize(const std::shared_ptr<const google::protobuf::MessageLite>& message);

}  // namespace rondo
