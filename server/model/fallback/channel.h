// Messages between the server and its process of ONNX Runtime, over a socket.
//
// The server first sends the file, as one tensor, and gets the shape of each output. After that it
// sends a call's inputs, and gets an empty message at once and the outputs in the end.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"

namespace rondo::fallback {

// The program ends with this where it lacks the memory even to answer.
inline constexpr int kOutOfMemoryStatus = 3;

inline std::unexpected<Error> OutOfMemory() {
  return Fail(Code::kResourceExhausted,
              "ONNX Runtime needs more memory for it than it may have (--max-device-bytes)");
}

using Message = Result<std::vector<Tensor>>;

// It fails with kUnavailable where the other end has gone, and with kCancelled once `give_up` says
// so. After any failure the socket is of no more use.
class Channel {
 public:
  Channel(int socket, std::function<bool()> give_up)
      : socket_(socket), give_up_(std::move(give_up)) {}

  Status Send(std::span<const TensorView> tensors) const;
  Status Send(const Message& message) const;
  // Fails with kResourceExhausted where the message has more than `most_bytes`.
  Result<Message> Receive(int64_t most_bytes) const;

 private:
  Status Send(int64_t code, std::span<const TensorView> tensors) const;
  Status Await(int16_t event) const;
  Status Read(std::string& bytes) const;

  int socket_;
  std::function<bool()> give_up_;
};

}  // namespace rondo::fallback
