// A client's links of shared memory, by the server that they reach.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "client/cpp/link/block_link.h"
#include "client/cpp/link/reply_sizes.h"
#include "client/cpp/link/stream_link.h"
#include "client/cpp/unary_call.h"

namespace rondo {

// Any thread may call it.
class Links {
 public:
  explicit Links(bool enabled) : enabled_(enabled) {}

  // It is not, for a while after a failure.
  bool IsWorthAsking(const std::string& address);
  void NoteFailure(const std::string& address);

  // One that has promised a stream, or null. Streams spread over as many links as there are
  // processors, so that both sides can use several threads.
  std::shared_ptr<StreamLink> ForStream(const v1::ShareMemoryResponse& invitation);
  // To the one replica that the connection reaches, or null.
  std::shared_ptr<BlockLink> ForBlocks(const std::shared_ptr<const Connection>& connection,
                                       Deadline deadline);

  ReplySizes& reply_sizes() { return reply_sizes_; }

 private:
  struct Reached {
    std::shared_ptr<BlockLink> link;
    std::weak_ptr<const Connection> connection;  // The last that has reached its server.
  };

  // A server has one handshake at a time, and no other server's callers wait for that. These two
  // let go of the lock meanwhile. The first returns false at the deadline.
  bool AwaitHandshake(std::unique_lock<std::mutex>& lock, const std::string& socket,
                      Deadline deadline = {});
  auto Handshake(std::unique_lock<std::mutex>& lock, const std::string& socket, const auto& open);
  void Sweep(const std::stop_token& stop);

  const bool enabled_;
  std::mutex failures_mutex_;  // Guards the one below.
  std::map<std::string, std::chrono::steady_clock::time_point> ask_again_;
  ReplySizes reply_sizes_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable handshake_ended_;
  // By the socket's name.
  std::set<std::string> in_handshake_;
  std::multimap<std::string, std::weak_ptr<StreamLink>> for_streams_;
  std::map<std::string, Reached> for_blocks_;
  std::jthread sweeping_;  // It ends with the last of those.
};

}  // namespace rondo
