#include "server/rpc/shared_tensors.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/host_memory.h"

namespace rondo {
namespace {

constexpr size_t kLeastPlacedBytes = 4 << 10, kAlignment = 64;

}  // namespace

FindShared SharedTensors::finder() {
  return [this](std::string_view name, DType type, const v1::SharedBytes& place) {
    return Read(name, type, place);
  };
}

Result<std::span<char>> SharedTensors::Find(std::string_view name, const v1::SharedBytes& place) {
  if (server_.blocks == nullptr) {
    return Fail(Code::kFailedPrecondition,
                "{} is in a block of shared memory, and the server runs without "
                "--allow-shared-memory; leave that out",
                name);
  }
  Result<BlockSlice> found =
      server_.blocks->Find(caller_, place.block(), place.offset(), place.size());
  if (!found) return Fail(found.error().code, "{}: {}", name, found.error().message);
  blocks_.push_back(std::move(found->owner));
  return found->bytes;
}

Result<std::string_view> SharedTensors::Read(std::string_view name, DType type,
                                             const v1::SharedBytes& place) {
  RONDO_ASSIGN(const std::span<char> bytes, Find(name, place));
  if (request_bytes_ == 0) request_bytes_ = static_cast<int64_t>(request_.ByteSizeLong());
  request_bytes_ += std::ssize(bytes);
  if (request_bytes_ > server_.limits.message_bytes) {
    return Fail(Code::kResourceExhausted,
                "with {} in shared memory, the request has {} bytes; the limit is {} "
                "(--max-message-bytes)",
                name, request_bytes_, server_.limits.message_bytes);
  }
  const std::string_view view(bytes.data(), bytes.size());
  if (IsFloat(type)) return view;
  return Metered([&]() -> Result<std::string_view> { return copies_.emplace_front(view); });
}

Status SharedTensors::SetRoom(const v1::SharedBytes& room) {
  RONDO_ASSIGN(room_, Find("reply_room", room));
  room_block_ = room.block();
  room_offset_ = room.offset();
  return {};
}

std::span<char> SharedTensors::TakeRoom(size_t bytes) {
  const size_t first = room_used_ + (-(room_offset_ + room_used_) % kAlignment);
  if (bytes < kLeastPlacedBytes || first + bytes > room_.size()) return {};
  room_used_ = first + bytes;
  return room_.subspan(first, bytes);
}

void SharedTensors::Describe(std::span<const char> part, v1::Tensor& tensor) const {
  v1::SharedBytes& place = *tensor.mutable_shared();
  place.set_block(room_block_);
  place.set_offset(room_offset_ + (part.data() - room_.data()));
  place.set_size(part.size());
}

void SharedTensors::PlaceY(Call& call) {
  call.y_room = y_ = TakeRoom(Elements(call.outputs.at("y")) * SizeOf(call.reply_type));
}

void SharedTensors::Place(std::vector<v1::Tensor*> tensors) {
  std::ranges::sort(tensors, std::greater(), [](auto* tensor) { return tensor->data().size(); });
  for (v1::Tensor* tensor : tensors) {
    const std::span<char> part = TakeRoom(tensor->data().size());
    if (part.empty()) continue;
    std::ranges::copy(tensor->data(), part.begin());
    tensor->clear_data();
    Describe(part, *tensor);
  }
}

void SharedTensors::Place(v1::ForwardResponse& response) {
  if (room_.empty()) return;
  if (!y_.empty()) Describe(y_, *response.mutable_y());
  std::vector<v1::Tensor*> tensors = {response.mutable_y()};
  if (response.has_hn()) tensors.push_back(response.mutable_hn());
  if (response.has_cn()) tensors.push_back(response.mutable_cn());
  Place(std::move(tensors));
}

void SharedTensors::Place(TensorMap& tensors) {
  if (room_.empty()) return;
  std::vector<v1::Tensor*> all;
  all.reserve(tensors.size());
  for (auto& named : tensors) all.push_back(&named.second);
  Place(std::move(all));
}

}  // namespace rondo
