#include "server/runtime/streams/stream.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

// Well within the 4 MiB that gRPC's clients take by default.
constexpr int64_t kHandoverBytes = 1 << 20;

}  // namespace

void Stream::BeginWork() {
  if (handing_over_ && !aborted() && pending_.empty()) HandOverSome();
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
  model_ = first.model;
  const Status takes_new = runtime_.Find(model_).and_then(
      [](const auto& version) { return CheckHasSequences(*version->model); });
  // A sequence that resumes needs only its own version.
  const bool known = takes_new || takes_new.error().code != Code::kNotFound;
  return known && !first.imports.empty() ? Status() : takes_new;
}

void Stream::Enqueue(StreamMessage message) {
  request_bytes_ += message.bytes;
  pending_.emplace_back(
      PendingMessage::Context{runtime_, options_.limits, model_, sequences_, quota_},
      std::move(message), options_.now());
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
    request_bytes_ -= pending_.back().request_bytes();
  }
}

void Stream::BeginMessages() {
  while (!aborted() && begun_ < pending_.size() && reply_bytes_ < kWindowBytes &&
         (running_ == 0 || !pending_[begun_].MustWait()) && HasVersions(pending_[begun_])) {
    Begin(pending_[begun_++]);
  }
}

bool Stream::HasVersions(PendingMessage& pending) {
  if (awaits_version_ != nullptr) return false;
  const Snapshot* snapshot = pending.versions().NextMissing();
  if (snapshot == nullptr || !options_.load_version) return true;
  awaits_version_ = &pending;
  const auto abandoned = [weak = weak_from_this()] {
    const std::shared_ptr<Stream> self = weak.lock();
    return !self || self->aborted();
  };
  const auto done = [weak = weak_from_this()](ImportedVersions::Found found) {
    const std::shared_ptr<Stream> self = weak.lock();
    if (!self) return;
    self->Update([&] {
      if (PendingMessage* waiting = std::exchange(self->awaits_version_, nullptr))
        waiting->versions().Supply(std::move(found));
    });
  };
  const std::optional<std::string> config(snapshot->model == model_ ? snapshot->config
                                                                    : std::nullopt);
  options_.load_version({model_, std::string(snapshot->model_hash), snapshot->model_version, config,
                         snapshot->frame, abandoned, done});
  return false;
}

void Stream::Begin(PendingMessage& pending) {
  std::vector<Job> jobs = pending.Begin(options_.now());
  const int64_t unwritten = std::exchange(reply_bytes_, reply_bytes_ + pending.reply_bytes());
  if (jobs.empty()) return pending.Settle(options_.now());
  ++running_;
  for (size_t index = 0; index < jobs.size(); ++index) {
    Job& job = jobs[index];
    job.unwritten_bytes = HasReply() ? unwritten : 0;
    job.abandoned = [this] { return aborted(); };
    job.done = [self = shared_from_this(), &pending, index](Result<Outcome> outcome) {
      self->Update([&] { self->Record(pending, index, std::move(outcome)); });
    };
    if (const Status admitted = Device::Submit(std::move(job)); !admitted) {
      Record(pending, index, std::unexpected(admitted.error()));
    }
  }
}

void Stream::Record(PendingMessage& pending, size_t job, Result<Outcome> outcome) {
  // The device has failed for good. The client can resume elsewhere, from what it has seen.
  if (!outcome && outcome.error().code == Code::kUnavailable) Abort(outcome.error());
  pending.Record(job, std::move(outcome));
  if (pending.running()) return;
  --running_;
  pending.Settle(options_.now());
}

void Stream::WriteReply() {
  StreamReply& reply = pending_.front().reply();
  reply.handover = to_hand_over_.has_value();
  if (reply.handover) {  // A sequence that gave no snapshot resumes from an earlier one.
    reply.errors.clear();
    reply.accepted = {};
  }
  transport_.Write(model_, reply);
}

void Stream::PopReply() {
  request_bytes_ -= pending_.front().request_bytes();
  reply_bytes_ -= pending_.front().reply_bytes();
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
      room -= PendingMessage::SnapshotBytes(sequence->slot.model());
    }
  }
  if (!ids->empty()) Enqueue({.owner = ids, .exports = *ids, .closes = *ids});
}

}  // namespace rondo
