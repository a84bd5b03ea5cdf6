// Holds traced requests until a thread of its own has exported them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <span>
#include <stop_token>
#include <thread>
#include <vector>

#include "server/telemetry/tracing/request_record.h"

namespace rondo {

// Blocks until the collector has answered, or until it is cancelled. Returns how many spans the
// collector has rejected. After kUnavailable it may be tried again.
using ExportSpans =
    std::function<Result<int64_t>(std::span<const TracedRequest>, const std::stop_token& cancel)>;

// Any thread may call it, and none waits for the collector: what finds the queue full is dropped.
class TraceQueue {
 public:
  struct Options {
    size_t capacity = 8192, batch = 512;  // In requests.
    // How long a batch may wait to fill, and the first pause after a failure.
    std::chrono::milliseconds period{500};
    int tries = 5;
    std::chrono::milliseconds last_patience{500};  // With the collector, when it is destroyed.
  };

  TraceQueue(ExportSpans send, const Options& options);
  ~TraceQueue();

  void Push(TracedRequest traced);

  int64_t exported_spans() const { return exported_; }
  int64_t dropped_spans() const { return dropped_; }

 private:
  // These are for its thread.
  void Run(const std::stop_token& stop);
  // Empty once it has stopped, and has none left.
  std::vector<TracedRequest> TakeBatch(const std::stop_token& stop);
  // Returns whether the collector has answered.
  bool Export(std::span<const TracedRequest> batch, const std::stop_token& stop);
  void LogChange(const Result<int64_t>& rejected);

  const ExportSpans send_;
  const Options options_;
  std::atomic<int64_t> exported_ = 0, dropped_ = 0;
  std::stop_source cancel_;
  std::promise<void> ended_;
  bool failing_ = false;

  std::mutex mutex_;  // Guards the two below.
  std::condition_variable_any filled_;
  std::deque<TracedRequest> waiting_;

  std::jthread thread_;
};

}  // namespace rondo
