#include "server/telemetry/tracing/trace_queue.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {

TraceQueue::TraceQueue(ExportSpans send, const Options& options)
    : send_(std::move(send)), options_(options), thread_(std::bind_front(&TraceQueue::Run, this)) {}

TraceQueue::~TraceQueue() {
  thread_.request_stop();
  ended_.get_future().wait_for(options_.last_patience);
  cancel_.request_stop();
}

void TraceQueue::Push(TracedRequest traced) {
  const std::scoped_lock lock(mutex_);
  if (waiting_.size() == options_.capacity) {
    dropped_ += traced.spans();
    return;
  }
  waiting_.push_back(std::move(traced));
  if (waiting_.size() == options_.batch) filled_.notify_one();
}

void TraceQueue::Run(const std::stop_token& stop) {
  while (!cancel_.stop_requested()) {
    const std::vector<TracedRequest> batch = TakeBatch(stop);
    if (batch.empty() || (!Export(batch, stop) && stop.stop_requested())) break;
  }
  ended_.set_value();
}

std::vector<TracedRequest> TraceQueue::TakeBatch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  do {
    filled_.wait_for(lock, stop, options_.period,
                     [&] { return waiting_.size() >= options_.batch; });
  } while (waiting_.empty() && !stop.stop_requested());
  const auto end =
      waiting_.begin() + static_cast<ptrdiff_t>(std::min(waiting_.size(), options_.batch));
  std::vector batch(std::move_iterator(waiting_.begin()), std::move_iterator(end));
  waiting_.erase(waiting_.begin(), end);
  return batch;
}

bool TraceQueue::Export(std::span<const TracedRequest> batch, const std::stop_token& stop) {
  int64_t spans = 0;
  for (const TracedRequest& traced : batch) spans += traced.spans();
  for (int tries = 1;; ++tries) {
    const bool last = tries == options_.tries || stop.stop_requested();
    const Result<int64_t> rejected = send_(batch, cancel_.get_token());
    LogChange(rejected);
    const bool again = !rejected && rejected.error().code == Code::kUnavailable && !last;
    const int64_t lost = std::clamp<int64_t>(rejected.value_or(spans), 0, spans);
    if (!again) {
      exported_ += spans - lost;
      dropped_ += lost;
    }
    if (rejected) return true;
    std::unique_lock lock(mutex_);
    filled_.wait_for(lock, stop, options_.period * (1 << (tries - 1)), [] { return false; });
    if (!again) return false;
  }
}

void TraceQueue::LogChange(const Result<int64_t>& rejected) {
  if (std::exchange(failing_, !rejected) == !rejected) return;
  if (rejected) return spdlog::info("spans are exported again");
  spdlog::warn("{}", rejected.error().message);
}

}  // namespace rondo
