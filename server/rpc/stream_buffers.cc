#include "server/rpc/stream_buffers.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "base/host_memory.h"
#include "server/rpc/stream_wire.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

// A slice keeps all of the block that the socket read it into, which may have 64 KiB.
constexpr size_t kLeastKeptSlice = 16 << 10;

std::string_view BytesOf(const grpc::Slice& slice) {
  return {reinterpret_cast<const char*>(slice.begin()), slice.size()};
}

bool HasGaps(const StreamReply& reply) {
  const auto is_large = [](const Tensor& of) {
    return of.bytes.size() >= GappedResponse::kLeastGap;
  };
  return (reply.y && is_large(*reply.y)) ||
         std::ranges::any_of(reply.outputs | std::views::values, is_large);
}

// The bytes of a long string stay where they are as it moves.
struct Sent {
  GappedResponse response;
  std::optional<Tensor> y;
  NamedTensors outputs;
};

grpc::Slice SliceOf(std::string_view bytes, const std::shared_ptr<Sent>& sent) {
  return {const_cast<char*>(bytes.data()),
          bytes.size(),  // NOLINT(bugprone-suspicious-stringview-*)
          [](void* owner) { delete static_cast<std::shared_ptr<Sent>*>(owner); },
          new std::shared_ptr(sent)};
}

}  // namespace

StreamMessage ReadStreamMessage(grpc::ByteBuffer& buffer, const CallLimits& limits) {
  const size_t size = buffer.Length();
  std::vector<grpc::Slice> slices;
  const bool dumped = buffer.Dump(&slices).ok();
  buffer.Clear();
  if (!dumped) return {.readable = Invalid("the message is no rondo.v1.StreamRequest")};
  if (slices.size() == 1 && size >= kLeastKeptSlice) {
    const auto slice = std::make_shared<grpc::Slice>(std::move(slices[0]));
    return ReadStreamMessage(BytesOf(*slice), slice, limits);
  }
  if (!HasRoomToRead(static_cast<int64_t>(size), static_cast<int64_t>(size)))
    return {.readable = OutOfHostMemory()};
  auto whole = std::make_shared<std::string>();
  whole->reserve(size);
  for (grpc::Slice& slice : slices) *whole += BytesOf(std::exchange(slice, {}));
  const std::string_view bytes = *whole;
  return ReadStreamMessage(bytes, std::move(whole), limits);
}

grpc::ByteBuffer Serialize(StreamReply& reply) {
  if (!HasGaps(reply)) {
    grpc::Slice slice(ResponseSize(reply));
    WriteResponse(reply, reinterpret_cast<char*>(const_cast<uint8_t*>(slice.begin())));
    return {&slice, 1};
  }
  GappedResponse response(reply);
  const auto sent =
      std::make_shared<Sent>(std::move(response), std::move(reply.y), std::move(reply.outputs));
  const std::string_view bytes = sent->response.bytes;
  std::vector<grpc::Slice> slices;
  slices.reserve(2 * sent->response.gaps.size() + 1);
  size_t next = 0;
  for (const auto& [at, values] : sent->response.gaps) {
    slices.emplace_back(&bytes[next], at - next);
    slices.push_back(SliceOf(values, sent));
    next = at;
  }
  if (next < bytes.size()) slices.push_back(SliceOf(bytes.substr(next), sent));
  return {slices.data(), slices.size()};
}

}  // namespace rondo
