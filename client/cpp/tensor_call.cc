#include "client/cpp/tensor_call.h"

#include "proto/translate.h"

namespace rondo {
namespace {

// Of a call, which is otherwise as fast in a message, and of one tensor in such a call.
constexpr size_t kLargeBytes = 256 << 10, kLeastSharedBytes = 4 << 10;
constexpr size_t kAlignment = 64;

size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

std::vector<v1::Tensor*> ValuesOf(TensorMap& tensors) {
  std::vector<v1::Tensor*> all;
  all.reserve(tensors.size());
  for (auto& named : tensors) all.push_back(&named.second);
  return all;
}

}  // namespace

std::vector<v1::Tensor*> TensorCall::TensorsOf(v1::ForwardResponse& response) {
  std::vector<v1::Tensor*> all = {response.mutable_y()};
  if (response.has_hn()) all.push_back(response.mutable_hn());
  if (response.has_cn()) all.push_back(response.mutable_cn());
  return all;
}

std::vector<v1::Tensor*> TensorCall::TensorsOf(v1::BackwardResponse& response) {
  return ValuesOf(*response.mutable_gradients());
}

std::vector<v1::Tensor*> TensorCall::TensorsOf(v1::InferResponse& response) {
  return ValuesOf(*response.mutable_outputs());
}

void TensorCall::operator()(v1::Tensor& message, const TensorView& view) {
  const bool later = view.bytes.size() >= kLeastSharedBytes;
  message = CopyToProto(later ? TensorView{view.type, view.shape} : view);
  sent_bytes_ += view.bytes.size();
  lacks_bytes_ |= view.bytes.empty() && !std::ranges::contains(view.shape, 0);
  if (!later) return;
  parts_.push_back({&message, view.bytes});
  part_bytes_ += Aligned(view.bytes.size());
}

bool TensorCall::IsLarge() {
  room_bytes_ = links_.reply_sizes().Foresee(kind_, sent_bytes_);
  return std::max(part_bytes_, room_bytes_) >= kLargeBytes;
}

bool TensorCall::PutInBlock(const std::shared_ptr<const Connection>& connection,
                            v1::SharedBytes& room) {
  link_ = links_.ForBlocks(connection, deadline_);
  if (link_) block_ = link_->Take(part_bytes_ + room_bytes_, deadline_);
  if (!block_) return false;
  const std::span<char> memory = block_->memory.bytes();
  size_t offset = 0;
  const auto describe = [&](v1::SharedBytes& place, size_t size) {
    place.set_block(block_->handle);
    place.set_offset(offset);
    place.set_size(size);
  };
  for (const auto& [message, bytes] : parts_) {
    describe(*message->mutable_shared(), bytes.size());
    offset += Aligned(bytes.copy(&memory[offset], bytes.size()));
  }
  describe(room, memory.size() - offset);
  return true;
}

void TensorCall::PutInMessages() {
  block_.reset();
  for (const auto& [message, bytes] : parts_) {
    message->clear_shared();
    message->set_data(bytes);
  }
}

bool TensorCall::GoesAgain(const Connection& connection, const Error& error) {
  if (IsAbsent(error)) {
    connections_.Avoid(connection);
    return true;
  }
  // A server that does not know the block says the first, and an older one the second.
  if (!error.message.contains("block of shared memory") &&
      (lacks_bytes_ || !error.message.contains(" has 0 bytes; ")))
    return false;
  if (link_->IsOpen()) links_.NoteFailure(connection.address);  // A proxy has chosen another.
  return true;
}

Status TensorCall::TakeFromBlock(const std::vector<v1::Tensor*>& tensors) {
  const std::string_view memory(block_->memory.bytes());
  for (v1::Tensor* tensor : tensors) {
    if (!tensor->has_shared()) continue;
    const v1::SharedBytes& place = tensor->shared();
    if (place.block() != block_->handle || place.offset() > memory.size())
      return Fail(Code::kInternal, "the reply names shared memory that is not its room");
    tensor->set_data(memory.substr(place.offset(), place.size()));
    tensor->clear_shared();
  }
  link_->Give(std::move(block_));
  return {};
}

void TensorCall::NoteSize(const std::vector<v1::Tensor*>& tensors) {
  size_t received = 0;
  for (const v1::Tensor* tensor : tensors) received += Aligned(tensor->data().size());
  links_.reply_sizes().Note(kind_, sent_bytes_, received);
}

}  // namespace rondo
