// The streams that a server has open.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>

#include "server/runtime/streams/stream.h"

namespace rondo {

// Any thread may call it. The runtime outlives it, and it outlives its streams' calls.
class Streams {
 public:
  Streams(const Runtime& runtime, StreamOptions options)
      : runtime_(runtime), options_(std::move(options)) {}

  // The caller starts the stream, and closes it once its transport has finished.
  std::shared_ptr<Stream> Open(Stream::Transport& transport, Quota* quota = nullptr);
  void Close(const std::shared_ptr<Stream>& stream);
  int64_t size() const;

  // Frees the slots of sequences that have been idle for too long.
  void ExpireIdle();
  // Hands over every stream, and ends any that opens later.
  void HandOver();

 private:
  std::vector<std::shared_ptr<Stream>> All() const;

  const Runtime& runtime_;
  const StreamOptions options_;
  mutable std::mutex mutex_;  // Guards the two below.
  std::unordered_set<std::shared_ptr<Stream>> open_;
  bool handing_over_ = false;
};

}  // namespace rondo
