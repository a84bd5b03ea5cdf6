#include "server/runtime/streams/stream.h"

#include <algorithm>
#include <utility>

#include "server/model/runners.h"

namespace rondo {
namespace {

// Well within the 4 MiB that gRPC's clients take by default.
constexpr int64_t kHandoverBytes = 1 << 20;

}  // namespace

void Stream::BeginWork() {
  if (handing_over_ && !aborted() && pending_.empty()) HandOverSome();
  if (running_ == 0) sequences_.Shrink();
  BeginMessages();
  if (aborted()) DropWaiting();
  if (const int64_t count = sequences_.TakeExpiries()) transport_.CountExpiries(model_, count);
}

void Stream::End(const Status& status) {
  sequences_.Clear();
  transport_.Finish(model_, status);
}

Status Stream::Bind(const StreamMessage& first) {
  if (first.model.empty() && !first.readable) return first.readable;
  if (first.model.empty()) return Invalid("a stream's first message needs the model's name");
  const ModelName name = ModelName::Parse(first.model);
  model_ = name.model;
  version_ = name.version;
  const Status takes_new = runtime_.Find(model_, version_).and_then([](const auto& version) {
    return CheckHasSequences(*version->model);
  });
  // A sequence that resumes needs only its own version.
  if (takes_new || first.imports.empty()) return takes_new;
  const auto found = runtime_.Find(model_);
  return found || found.error().code != Code::kNotFound ? Status() : takes_new;
}

void Stream::Enqueue(StreamMessage message) {
  request_bytes_ += message.bytes;
  pending_.emplace_back(*this, std::move(message), options_.now());
}

void Stream::Received(StreamMessage message) {
  Update([&] {
    NoteRead();
    if (!open()) return;
    const Status bound = model_.empty() ? Bind(message) : Status();
    bound ? Enqueue(std::move(message)) : Abort(bound.error());
  });
}

void Stream::HandOver() {
  Update([&] {
    if (!open()) return;
    handing_over_ = true;
    Close(Fail(Code::kUnavailable, "the server is shutting down; resume on another"));
    DropWaiting();
  });
}

void Stream::ExpireIdle() {
  Update([&] { sequences_.ExpireIdle(options_.now()); });
}

void Stream::DropWaiting() {
  awaits_version_ = nullptr;
  for (; pending_.size() > begun_; pending_.pop_back()) {
    request_bytes_ -= pending_.back().message.bytes;
  }
}

void Stream::BeginMessages() {
  const auto is_busy = [&](SequenceId id) { return sequences_.IsBusy(id); };
  while (!aborted() && !joined_ && begun_ < pending_.size() && reply_bytes_ < kWindowBytes &&
         (running_ == 0 || !pending_[begun_].message.AnyId(is_busy)) &&
         HasVersions(pending_[begun_])) {
    Begin(pending_[begun_++]);
  }
}

bool Stream::HasVersions(Item& item) {
  if (awaits_version_ != nullptr) return false;
  const Snapshot* snapshot = item.versions.NextMissing();
  if (snapshot == nullptr || !options_.load_version) return true;
  awaits_version_ = &item;
  const auto abandoned = [weak = weak_from_this()] {
    const std::shared_ptr<Stream> self = weak.lock();
    return !self || self->aborted();
  };
  const auto done = [weak = weak_from_this()](ImportedVersions::Found found) {
    const std::shared_ptr<Stream> self = weak.lock();
    if (!self) return;
    self->Update([&] {
      if (Item* waiting = std::exchange(self->awaits_version_, nullptr))
        waiting->versions.Supply(std::move(found));
    });
  };
  const std::optional<std::string> config(snapshot->model == model_ ? snapshot->config
                                                                    : std::nullopt);
  options_.load_version({model_, std::string(snapshot->model_hash), snapshot->model_version, config,
                         snapshot->frame, abandoned, done});
  return false;
}

PendingMessage& Stream::Prepare(Item& item) {
  item.begun = std::make_unique<PendingMessage>(
      PendingMessage::Context{runtime_, options_.limits, model_, sequences_, quota_, version_},
      item.message, options_.now());
  return *item.begun;
}

void Stream::Begin(Item& item) {
  std::vector<Job> jobs = Prepare(item).Begin(item.versions);
  item.versions.Release();
  const int64_t unwritten = std::exchange(reply_bytes_, reply_bytes_ + item.begun->reply_bytes());
  if (jobs.empty()) return Settle(item);
  ++running_;
  for (Job& job : jobs) job.unwritten_bytes = HasReply() ? unwritten : 0;
  if (Join(jobs[0])) return;
  for (size_t index = 0; index < jobs.size(); ++index) Submit(item, index, std::move(jobs[index]));
}

void Stream::SendToDevice(Job job, const auto& take) {
  job.origin = transport_.executor();
  job.abandoned = [this] { return aborted(); };
  job.done = [self = shared_from_this(), take](Result<Outcome> outcome) {
    self->Update([&] { take(std::move(outcome)); });
  };
  if (const Status admitted = Device::Submit(std::move(job)); !admitted)
    take(std::unexpected(admitted.error()));
}

void Stream::Submit(Item& item, size_t index, Job job) {
  SendToDevice(std::move(job), [this, &item, index](Result<Outcome> outcome) {
    Record(item, index, std::move(outcome));
  });
}

void Stream::Record(Item& item, size_t job, Result<Outcome> outcome) {
  // The device has failed for good. The client can resume elsewhere, from what it has seen.
  if (!outcome && outcome.error().code == Code::kUnavailable) Abort(outcome.error());
  item.begun->Record(job, std::move(outcome));
  if (item.begun->running()) return;
  --running_;
  Settle(item);
}

void Stream::Settle(Item& item) {
  const Clock::time_point now = options_.now();
  item.begun->Settle(now);
  StreamReply& reply = item.begun->reply();
  reply.duration = now - item.arrived;
  reply.arrived = item.arrived;
  reply.traceparents = item.message.traceparents;
}

bool Stream::Join(Job& job) {
  const Item& first = pending_[begun_ - 1];
  if (begun_ == pending_.size() || first.alone || !first.begun->CanBeFollowed()) return false;
  const LoadedModel& loaded = *job.loaded;
  // One row's failure would leave the others moved on.
  if (job.call.batch() > 1 && CanRowFail(loaded.model(), loaded.runner(), job.call)) return false;
  JoinedCalls calls(loaded.model(), std::move(job.call), pending_.size() - begun_, options_.limits);
  while (AddNext(calls)) {
  }
  if (calls.size() == 1) {
    job.call = calls.TakeFirst();
    return false;
  }
  job.call = calls.Join();
  joined_ = std::make_unique<Joined>(std::move(calls), job.loaded, job.unwritten_bytes);
  SendToDevice(std::move(job), [this](Result<Outcome> outcome) { EndJoined(std::move(outcome)); });
  return true;
}

bool Stream::AddNext(JoinedCalls& calls) {
  const PendingMessage& last = *pending_[begun_ - 1].begun;
  if (begun_ == pending_.size() || reply_bytes_ >= kWindowBytes || !calls.HasRoom() ||
      !last.CanBeFollowed()) {
    return false;
  }
  Item& next = pending_[begun_];
  std::optional<Call> call = Prepare(next).Follow(last);
  if (!call || !calls.Add(*std::move(call))) {
    next.begun.reset();
    return false;
  }
  reply_bytes_ += next.begun->reply_bytes();
  ++running_;
  ++begun_;
  return true;
}

void Stream::EndJoined(Result<Outcome> outcome) {
  const std::unique_ptr<Joined> joined = std::move(joined_);
  const size_t first = begun_ - joined->calls.size();
  if (outcome && outcome->failed_rows.empty()) {
    for (size_t next = first; Outcome& own : joined->calls.Split(*std::move(outcome)))
      Record(pending_[next++], 0, std::move(own));
    return;
  }
  outcome = {};  // With its lease.
  for (; begun_ > first + 1; --running_) {
    Item& item = pending_[--begun_];
    reply_bytes_ -= std::exchange(item.begun, nullptr)->reply_bytes();
    item.alone = true;
  }
  Submit(pending_[first], 0,
         {.call = joined->calls.TakeFirst(),
          .loaded = joined->loaded,
          .unwritten_bytes = joined->unwritten_bytes});
}

void Stream::WriteReply() {
  StreamReply& reply = pending_.front().begun->reply();
  reply.handover = to_hand_over_.has_value();
  if (reply.handover) {  // A sequence that gave no snapshot resumes from an earlier one.
    reply.errors.clear();
    reply.errors_by_version.clear();
    reply.accepted = {};
  }
  transport_.Write(model_, reply);
}

void Stream::PopReply() {
  request_bytes_ -= pending_.front().message.bytes;
  reply_bytes_ -= pending_.front().begun->reply_bytes();
  pending_.pop_front();
  --begun_;
}

void Stream::HandOverSome() {
  if (!to_hand_over_) to_hand_over_ = sequences_.Ids();
  const auto ids = std::make_shared<std::vector<SequenceId>>();
  int64_t room = std::min(kHandoverBytes, options_.limits.message_bytes / 4);
  for (; room > 0 && std::ssize(*ids) < options_.limits.batch && !to_hand_over_->empty();
       to_hand_over_->pop_back()) {
    if (const Sequence* sequence = sequences_.Find(to_hand_over_->back(), options_.now())) {
      ids->push_back(to_hand_over_->back());
      room -= PendingMessage::SnapshotBytes(sequence->model());
    }
  }
  if (!ids->empty()) Enqueue({.owner = ids, .exports = *ids, .closes = *ids});
}

}  // namespace rondo
