#include "client/cpp/sequence_batcher.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <tuple>
#include <utility>

#include "client/cpp/pipelines.h"
#include "client/cpp/server_errors.h"
#include "client/cpp/trace_scope.h"

namespace rondo {
namespace {

using Action = SequenceRequest::Action;

// Messages that have been made smaller for a server's limit double after so many rounds.
constexpr int64_t kRoundsToGrow = 1024;
// Later sequences get another stream, which chooses its replica anew.
constexpr int64_t kSequencesPerStream = 4096;
// Of a sequence's requests that have no reply, before Submit waits.
constexpr int64_t kWindowRequests = 256;
// How long a close waits for a server that is away. It takes effect all the same.
constexpr std::chrono::seconds kCloseWait(1);

thread_local bool in_callback = false;

// Whether the other requests in a message can have caused it.
bool MayBeAnothers(const Error& error) {
  return IsPastLimit(error) || error.code == Code::kInvalidArgument ||
         error.code == Code::kInternal;
}

// Of a request that the server has taken.
void NoteEffect(const SequenceRequest& request) {
  SequenceRecord& record = *request.record;
  if (request.action == Action::kFinish) record.close_sent = true;
  if (request.action != Action::kFeed || !record.has_tail) return;
  if (request.x) record.audio_type = request.x->type;
  for (const auto& [name, audio] : request.named) record.audio_type = audio.type;
}

std::vector<std::string_view> TraceparentsOf(const SequenceBatch& batch) {
  std::vector<std::string_view> parents;
  for (const SequenceRequest& request : batch.requests) {
    if (!request.traceparent.empty()) parents.push_back(request.traceparent);
  }
  return parents;
}

// A stream's end waits for its callbacks, so it cannot come within one.
void Destroy(SequenceBatcher* batcher) {
  std::unique_ptr<SequenceBatcher> owned(batcher);
  if (in_callback) std::thread([owned = std::move(owned)] {}).detach();
}

}  // namespace

// Only closes can be left, and the end of the call does their work.
SequenceBatcher::~SequenceBatcher() {
  const std::scoped_lock lock(mutex_);
  if (sent_ > 0) stream_.Cancel();
}

bool SequenceBatcher::InCallback() { return in_callback; }

void SequenceBatcher::Submit(SequenceRequest request) {
  if (const auto parents = TraceScope::Current(); !parents.empty())
    request.traceparent = parents.front();
  std::unique_lock lock(mutex_);
  SequenceRecord& record = *request.record;
  answered_.wait(lock, [&] { return in_callback || record.unanswered < kWindowRequests; });
  if (record.refuses) {
    lock.unlock();
    return request.done(Fail(Code::kFailedPrecondition, "the sequence is closed"));
  }
  record.refuses = request.action == Action::kFinish;
  Enqueue(std::move(request));
  SendRound(lock);
}

void SequenceBatcher::RefuseMore(SequenceRecord& record) {
  const std::scoped_lock lock(mutex_);
  record.refuses = true;
}

void SequenceBatcher::Close(const std::shared_ptr<SequenceRecord>& record) {
  std::unique_lock lock(mutex_);
  answered_.wait(lock, [&] { return record->close_sent || record->unanswered == 0; });
  if (!std::exchange(record->close_sent, true)) {
    Enqueue({.record = record, .action = Action::kClose});
    SendRound(lock);
  }
  answered_.wait_for(lock, kCloseWait, [&] { return record->unanswered == 0; });
}

void SequenceBatcher::Enqueue(SequenceRequest request) {
  SequenceRecord& record = *request.record;
  ++record.unanswered;
  if (std::exchange(record.busy, true)) {
    record.backlog.push_back(std::move(request));
  } else {
    ready_.push_back(std::move(request));
  }
}

void SequenceBatcher::SendRound(std::unique_lock<std::mutex>& lock) {
  if (sent_ > 0 || ready_.empty()) return;
  for (SequenceRequest& close : std::exchange(unclosed_, {})) Enqueue(std::move(close));
  for (SequenceRequest& request : ready_) {
    // Only now have the sequence's chunks run.
    if (request.action == Action::kFinish && request.record->has_tail)
      std::ignore = request.SetNamed(NoAudio(request.record->audio_type), 1);
  }
  if (++rounds_ % kRoundsToGrow == 0) message_bytes_ = std::min(2 * message_bytes_, kMessageBytes);
  std::vector<SequenceBatch> batches =
      SequenceBatch::Make(std::exchange(ready_, {}), message_bytes_);
  // Replies come in order, so the largest messages go last.
  std::ranges::stable_sort(batches, {}, [](const SequenceBatch& batch) {
    return std::pair(batch.bytes > kMessageBytes, batch.requests.front().action);
  });
  sent_ = batches.size();
  lock.unlock();
  for (SequenceBatch& batch : batches) {
    NamedTensors joined;
    const StreamRequest message = batch.Message(joined);
    const TraceScope scope(TraceparentsOf(batch));  // And not this thread's own.
    stream_.Send(message, [this, own = std::move(batch)](Result<StreamReply> reply) mutable {
      Settle(std::move(own), std::move(reply));
    });
  }
  lock.lock();
}

bool SequenceBatcher::Retries(SequenceRequest& request, const Error& error,
                              const SequenceBatch& batch) {
  if (batch.requests.size() > 1 && MayBeAnothers(error)) {
    if (IsPastLimit(error)) message_bytes_ = std::min(message_bytes_, batch.bytes / 2);
    request.most_shared = std::ssize(batch.requests) / 2;
    ready_.push_back(std::move(request));
    return true;
  }
  // So this request was too much, and not the size of messages.
  if (IsPastLimit(error)) message_bytes_ = kMessageBytes;
  if (request.action == Action::kClose && error.code != Code::kNotFound)
    unclosed_.push_back({.record = request.record, .action = Action::kClose});
  return false;
}

void SequenceBatcher::Release(SequenceRecord& record) {
  record.busy = !record.backlog.empty();
  if (!record.busy) return;
  ready_.push_back(std::move(record.backlog.front()));
  record.backlog.pop_front();
}

void SequenceBatcher::Settle(SequenceBatch batch, Result<StreamReply> reply) {
  // Such a request has changed nothing, unlike one whose outputs do not split.
  std::vector<bool> refused;
  refused.reserve(batch.requests.size());
  for (const SequenceRequest& request : batch.requests)
    refused.push_back(!reply || reply->errors.contains(request.record->id));
  std::vector<Result<SequenceReply>> results = batch.Split(std::move(reply));

  std::vector<size_t> finished;
  std::unique_lock lock(mutex_);
  for (size_t index = 0; index < results.size(); ++index) {
    SequenceRequest& request = batch.requests[index];
    if (refused[index] && Retries(request, results[index].error(), batch)) continue;
    if (!refused[index]) NoteEffect(request);
    Release(*request.record);
    finished.push_back(index);
  }
  lock.unlock();

  // Before the next round, which what these feed then joins.
  const bool outer = std::exchange(in_callback, true);
  for (const size_t index : finished) {
    auto done = std::move(batch.requests[index].done);
    if (done) done(std::move(results[index]));
  }
  in_callback = outer;

  lock.lock();
  for (const size_t index : finished) --batch.requests[index].record->unanswered;
  --sent_;
  answered_.notify_all();
  SendRound(lock);
}

std::shared_ptr<SequenceBatcher> SequenceBatchers::Join(
    std::string_view model, const StreamOptions& options,
    const std::function<Stream()>& open_stream) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(newest_, [](const auto& entry) { return entry.second.batcher.expired(); });
  Newest& newest = newest_[{std::string(model), options.snapshot_steps, options.snapshot_bytes,
                            options.resume_timeout.count()}];
  std::shared_ptr<SequenceBatcher> batcher =
      newest.sequences < kSequencesPerStream ? newest.batcher.lock() : nullptr;
  if (!batcher) {
    batcher = {new SequenceBatcher(open_stream()), Destroy};
    newest = {batcher};
  }
  ++newest.sequences;
  return batcher;
}

}  // namespace rondo
