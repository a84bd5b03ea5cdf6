#include "server/model/fallback/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ranges>
#include <utility>

namespace rondo::fallback {
namespace {

// A message is its size, a code, and tensors to its end. A tensor is its type, rank, shape and
// bytes. Where the code is not zero, the only tensor is an error's text.
constexpr int kPollMilliseconds = 10;

std::unexpected<Error> Gone() { return Fail(Code::kUnavailable, "the other process has ended"); }

void Append(int64_t number, std::string& to) {
  to.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

Result<int64_t> TakeNumber(std::string_view& from) {
  int64_t number = 0;
  if (from.size() < sizeof(number)) return Gone();
  std::memcpy(&number, from.data(), sizeof(number));
  from.remove_prefix(sizeof(number));
  return number;
}

// The other process may have gone wrong in any way.
Result<Tensor> TakeTensor(std::string_view& from) {
  RONDO_ASSIGN(const int64_t type, TakeNumber(from));
  RONDO_ASSIGN(const int64_t rank, TakeNumber(from));
  if (type < 0 || type > std::to_underlying(DType::kI16)) return Gone();
  Tensor tensor{static_cast<DType>(type)};
  for (int64_t axis = 0; axis < rank; ++axis) {
    RONDO_ASSIGN(tensor.shape.emplace_back(), TakeNumber(from));
  }
  RONDO_ASSIGN(const int64_t bytes, TakeNumber(from));
  tensor.bytes = from.substr(0, bytes);
  from.remove_prefix(tensor.bytes.size());
  RONDO_TRY(CheckSize("an output", tensor.type, tensor.shape, tensor.bytes.size()));
  return tensor;
}

}  // namespace

Status Channel::Await(int16_t event) const {
  for (pollfd watched{socket_, event}; !give_up_();) {
    if (poll(&watched, 1, kPollMilliseconds) > 0) return {};
  }
  return Fail(Code::kCancelled, "the call was cancelled, or its deadline passed");
}

Status Channel::Read(std::string& bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    RONDO_TRY(Await(POLLIN));
    const ssize_t count = recv(socket_, &bytes[done], bytes.size() - done, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return Gone();
    done += std::max<ssize_t>(count, 0);
  }
  return {};
}

Status Channel::Send(int64_t code, std::span<const TensorView> tensors) const {
  std::string bytes(sizeof(int64_t), '\0');
  Append(code, bytes);
  for (const TensorView& tensor : tensors) {
    Append(std::to_underlying(tensor.type), bytes);
    Append(std::ssize(tensor.shape), bytes);
    for (const int64_t size : tensor.shape) Append(size, bytes);
    Append(std::ssize(tensor.bytes), bytes);
    bytes += tensor.bytes;
  }
  const auto size = static_cast<int64_t>(bytes.size() - sizeof(int64_t));
  std::memcpy(bytes.data(), &size, sizeof(size));
  for (std::string_view rest = bytes; !rest.empty();) {
    RONDO_TRY(Await(POLLOUT));
    const ssize_t count = send(socket_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN && errno != EINTR) return Gone();
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return {};
}

Status Channel::Send(std::span<const TensorView> tensors) const { return Send(0, tensors); }

Status Channel::Send(const Message& message) const {
  if (message) {
    return Send(0,
                *message | std::views::transform(&Tensor::view) | std::ranges::to<std::vector>());
  }
  const auto& [code, text] = message.error();
  const TensorView tensor{DType::kU8, {std::ssize(text)}, text};
  return Send(std::to_underlying(code), {&tensor, 1});
}

Result<Message> Channel::Receive(int64_t most_bytes) const {
  std::string bytes(sizeof(int64_t), '\0');
  RONDO_TRY(Read(bytes));
  std::string_view rest = bytes;
  RONDO_ASSIGN(const int64_t size, TakeNumber(rest));
  if (size < 0 || size > most_bytes) {
    return Fail(Code::kResourceExhausted,
                "the outputs have {} bytes, which no reply holds (--max-message-bytes)", size);
  }
  bytes.resize(size);
  RONDO_TRY(Read(bytes));
  rest = bytes;
  RONDO_ASSIGN(const int64_t code, TakeNumber(rest));
  std::vector<Tensor> tensors;
  while (!rest.empty()) {
    RONDO_ASSIGN(tensors.emplace_back(), TakeTensor(rest));
  }
  if (code == 0) return Message(std::move(tensors));
  if (tensors.empty()) return Gone();
  return Result<Message>(std::in_place, std::unexpect,
                         Error{static_cast<Code>(code), std::move(tensors[0].bytes)});
}

}  // namespace rondo::fallback
