#include "server/rpc/wire.h"

#include <grpcpp/impl/proto_utils.h>

#include <tuple>

#include "base/host_memory.h"

namespace rondo {
namespace {

// A small integer is one byte, and eight in an array that doubles as it grows.
constexpr int64_t kMostGrowth = 32;
// So that probes are answered, and sequences can be closed, when the memory is full.
constexpr int64_t kAlwaysReadBytes = 4 << 10;

}  // namespace

Status Parse(grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message) {
  const auto bytes = static_cast<int64_t>(buffer.Length());
  const Status parsed = Metered(kMostGrowth * bytes + HostMemory::kLargeBytes,
                                "the most for a message of its size", [&]() -> Status {
                                  if (bytes > kAlwaysReadBytes && !HostMemory::HasRoom(bytes))
                                    return OutOfHostMemory();
                                  grpc::ProtoBufferReader reader(&buffer);
                                  if (message.ParseFromZeroCopyStream(&reader)) return {};
                                  return Invalid("the message is no {}", message.GetTypeName());
                                });
  buffer.Clear();
  return parsed;
}

grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message) {
  grpc::Slice slice(message.ByteSizeLong());
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

}  // namespace rondo
