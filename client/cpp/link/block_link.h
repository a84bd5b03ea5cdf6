// The client's end of a link that carries blocks, and the blocks that wait to be used again.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/link/socket.h"

namespace rondo {

// Any thread may call it.
class BlockLink : public std::enable_shared_from_this<BlockLink> {
 public:
  // The server drops it when it is destroyed.
  struct Block {
    ~Block();

    std::weak_ptr<BlockLink> link;
    SharedBlock memory;
    std::string handle;
    std::chrono::steady_clock::time_point used;
  };

  explicit BlockLink(Descriptor socket) : socket_(std::move(socket)) {}

  bool IsOpen() const;
  // One with so many bytes at least. Null where the server or the system has no room.
  std::unique_ptr<Block> Take(size_t bytes, Deadline deadline);
  // Only for a block that no call can touch any more.
  void Give(std::unique_ptr<Block> block);
  // Drops the blocks that have been idle for a while. Returns whether it has been so itself.
  bool Sweep();

 private:
  const Descriptor socket_;
  std::mutex asking_;                         // Held until the server has answered.
  std::mutex mutex_;                          // Guards the three below.
  std::vector<std::unique_ptr<Block>> idle_;  // The most recent last.
  std::chrono::steady_clock::time_point used_ = std::chrono::steady_clock::now(), full_until_;
};

}  // namespace rondo
