// How a client makes a link, and memory for it. docs/shared-memory.md has the rules.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "client/cpp/unary_call.h"
#include "proto/link/packets.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo {

// A link's socket, once the server there has proven itself. No file where anything fails.
Descriptor AcceptInvitation(const v1::ShareMemoryResponse& invitation, Deadline deadline = {});

// Memory that the server has mapped too.
class SharedBlock {
 public:
  // Makes one, and sends it after that letter. `answer` gets what the server accepts it with.
  static std::optional<SharedBlock> Share(const Descriptor& socket, char letter, size_t size,
                                          link::Packet& answer, Deadline deadline = {});

  SharedBlock(SharedBlock&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  ~SharedBlock();

  std::span<char> bytes() const { return bytes_; }

 private:
  explicit SharedBlock(std::span<char> bytes) : bytes_(bytes) {}

  std::span<char> bytes_;
};

}  // namespace rondo
