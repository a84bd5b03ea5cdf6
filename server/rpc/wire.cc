#include "server/rpc/wire.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/impl/proto_utils.h>

#include <tuple>
#include <utility>
#include <vector>

#include "base/host_memory.h"

namespace rondo {
namespace {

// A small integer is one byte, and eight in an array that doubles as it grows.
constexpr int64_t kMostGrowth = 32;
// So that probes are answered, and sequences can be closed, when the memory is full.
constexpr int64_t kAlwaysReadBytes = 4 << 10;
constexpr size_t kLeastAliasedMessage = 256 << 10, kSliceBytes = 8 << 10;

using Owner = std::shared_ptr<const google::protobuf::MessageLite>;

// Protobuf copies a string that fits the rest of a slice, and aliases any other.
class SliceWriter final : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  explicit SliceWriter(Owner owner) : owner_(std::move(owner)) {}

  grpc::ByteBuffer buffer() const { return {slices_.data(), slices_.size()}; }

  bool Next(void** data, int* size) override {
    *data = const_cast<uint8_t*>(slices_.emplace_back(kSliceBytes).begin());
    bytes_ += * size = kSliceBytes;
    return true;
  }
  void BackUp(int count) override {
    if (count == 0) return;
    slices_.back() = slices_.back().sub(0, slices_.back().size() - count);
    bytes_ -= count;
  }
  int64_t ByteCount() const override { return bytes_; }

  bool AllowsAliasing() const override { return true; }
  bool WriteAliasedRaw(const void* data, int size) override {
    slices_.emplace_back(
        const_cast<void*>(data), size, [](void* owner) { delete static_cast<Owner*>(owner); },
        new Owner(owner_));
    bytes_ += size;
    return true;
  }

 private:
  Owner owner_;
  std::vector<grpc::Slice> slices_;
  int64_t bytes_ = 0;
};

Status ParseWithinLimits(int64_t bytes, const google::protobuf::MessageLite& message,
                         const auto& parse) {
  return Metered(kMostGrowth * bytes + HostMemory::kLargeBytes,
                 "the most for a message of its size", [&]() -> Status {
                   if (!HasRoomToRead(bytes, bytes)) return OutOfHostMemory();
                   if (parse()) return {};
                   return Invalid("the message is no {}", message.GetTypeName());
                 });
}

}  // namespace

bool HasRoomToRead(int64_t message_bytes, int64_t needed) {
  return message_bytes <= kAlwaysReadBytes || HostMemory::HasRoom(needed);
}

Status Parse(grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message) {
  const Status parsed = ParseWithinLimits(static_cast<int64_t>(buffer.Length()), message, [&] {
    grpc::ProtoBufferReader reader(&buffer);
    return message.ParseFromZeroCopyStream(&reader);
  });
  buffer.Clear();
  return parsed;
}

Status Parse(std::string_view bytes, google::protobuf::MessageLite& message) {
  return ParseWithinLimits(std::ssize(bytes), message,
                           [&] { return message.ParseFromString(bytes); });
}

grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message) {
  grpc::Slice slice(message.ByteSizeLong());
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

grpc::ByteBuffer Serialize(const Owner& message) {
  if (message->ByteSizeLong() < kLeastAliasedMessage) return Serialize(*message);
  SliceWriter writer(message);
  {
    google::protobuf::io::CodedOutputStream coded(&writer);
    coded.EnableAliasing(true);
    message->SerializeWithCachedSizes(&coded);
  }
  return writer.buffer();
}

}  // namespace rondo
