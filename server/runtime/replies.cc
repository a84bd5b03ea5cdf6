#include "server/runtime/replies.h"

#include <map>
#include <ranges>
#include <utility>

#include "server/model/audio_chunks.h"

namespace rondo {
namespace {

// A lone reply up to this size is sent sooner than a reply thread wakes.
constexpr int64_t kQuickReplyBytes = int64_t{64} << 10;
// Past either, a reply thread's task takes far longer than waking another does.
constexpr size_t kRepliesPerTask = 16;
constexpr int64_t kTaskBytes = int64_t{128} << 10;
// A larger one would hold up its origin's other work.
constexpr int64_t kMostBytesAtOrigin = int64_t{1} << 20;

bool IsQuick(const Job& job, const Result<Outcome>& outcome) {
  if (HasLongAudio(job.call)) return false;
  if (job.call.y_room.empty() || !outcome) return job.call.bytes <= kQuickReplyBytes;
  int64_t bytes = 0;
  for (const Tensor& tensor : outcome->tensors | std::views::values)
    bytes += std::ssize(tensor.bytes);
  return bytes <= kQuickReplyBytes;
}

void Deliver(Job& job, Result<Outcome> outcome) {
  const std::shared_ptr<StagedCall> staged = std::move(job.call.staged);
  if (outcome && staged) static_cast<Reply&>(*outcome) = staged->TakeReply();
  job.done(std::move(outcome));
}

// A task.
struct Replies {
  void operator()() {
    for (auto [job, outcome] : std::views::zip(jobs, outcomes)) Deliver(job, std::move(outcome));
  }

  Jobs jobs;
  std::vector<Result<Outcome>> outcomes;
  int64_t bytes = 0;
};

}  // namespace

void DeliverReplies(Jobs jobs, std::vector<Result<Outcome>> outcomes, bool idle, ReplyPool& pool) {
  if (idle && jobs.size() == 1 && IsQuick(jobs.front(), outcomes[0]))
    return Deliver(jobs.front(), std::move(outcomes[0]));
  std::map<Executor*, Replies> by_origin;
  std::vector<ReplyPool::Task> tasks;
  Replies pooled;
  for (Result<Outcome>& outcome : outcomes) {
    const Job& job = jobs.front();
    if (outcome && HasLongAudio(job.call)) {
      Replies alone;
      alone.jobs.splice(alone.jobs.end(), jobs, jobs.begin());
      alone.outcomes.push_back(std::move(outcome));
      pool.PostLong(std::move(alone));
      continue;
    }
    Replies& to =
        job.origin && job.call.bytes <= kMostBytesAtOrigin ? by_origin[job.origin] : pooled;
    to.bytes += job.call.bytes;
    to.jobs.splice(to.jobs.end(), jobs, jobs.begin());
    to.outcomes.push_back(std::move(outcome));
    if (pooled.jobs.size() == kRepliesPerTask || pooled.bytes >= kTaskBytes)
      tasks.emplace_back(std::exchange(pooled, {}));
  }
  if (!pooled.jobs.empty()) tasks.emplace_back(std::move(pooled));
  if (!tasks.empty()) pool.Post(std::move(tasks));
  for (auto& [origin, replies] : by_origin) pool.PostTo(*origin, std::move(replies));
}

}  // namespace rondo
