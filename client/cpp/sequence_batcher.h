// Carries the sequences of many callers on one stream.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "client/cpp/sequence_batch.h"

namespace rondo {

// Its sequences own it, and any thread may call it.
//
// It works in rounds. A round sends the first request of each sequence that has one, and the next
// begins when all its messages have their replies. A failed request has changed nothing, so it goes
// again among half as many, until it succeeds or fails alone.
class SequenceBatcher {
 public:
  explicit SequenceBatcher(Stream stream) : stream_(std::move(stream)) {}
  ~SequenceBatcher();

  static bool InCallback();

  bool uses_shared_memory() const { return stream_.uses_shared_memory(); }
  SequenceId NextId() { return ++last_id_; }
  void Submit(SequenceRequest request);
  void RefuseMore(SequenceRecord& record);
  void Close(const std::shared_ptr<SequenceRecord>& record);

 private:
  static constexpr int64_t kMessageBytes = 1 << 20;

  // These are called with the lock held.
  void Enqueue(SequenceRequest request);
  void SendRound(std::unique_lock<std::mutex>& lock);
  bool Retries(SequenceRequest& request, const Error& error, const SequenceBatch& batch);
  void Release(SequenceRecord& record);

  void Settle(SequenceBatch batch, Result<StreamReply> reply);

  std::atomic<SequenceId> last_id_ = 0;
  std::mutex mutex_;  // Guards all below but the stream.
  std::condition_variable answered_;
  std::vector<SequenceRequest> ready_;
  std::vector<SequenceRequest> unclosed_;  // Closes that failed. They join the next round.
  size_t sent_ = 0;                        // Messages of this round that are not settled.
  int64_t message_bytes_ = kMessageBytes, rounds_ = 0;
  Stream stream_;  // The last, since its end waits for callbacks that use the rest.
};

// A client's batchers that have sequences. Any thread may call it.
class SequenceBatchers {
 public:
  // For one more sequence.
  std::shared_ptr<SequenceBatcher> Join(std::string_view model, const StreamOptions& options,
                                        const std::function<Stream()>& open_stream);

 private:
  struct Newest {
    std::weak_ptr<SequenceBatcher> batcher;
    int64_t sequences = 0;  // That it has ever had.
  };

  std::mutex mutex_;
  std::map<std::tuple<std::string, int64_t, int64_t, double>, Newest> newest_;
};

}  // namespace rondo
