#include "server/runtime/streams/stream.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

// Well within the 4 MiB that gRPC's clients take by default.
constexpr int64_t kHandoverBytes = 1 << 20;

}  // namespace

void Stream::Update(const auto& change) {
  const std::scoped_lock lock(mutex_);
  if (phase_ == Phase::kFinished) return;
  change();
  do {
    BeginMessages();
    WriteReply();
  } while (phase_ == Phase::kHandingOver && pending_.empty() && HandOverSome());
  if (const int64_t count = sequences_.TakeExpiries()) port_.CountExpiries(model_, count);
  if (phase_ == Phase::kOpen) {
    const bool full =
        pending_.size() >= kWindowMessages || request_bytes_ + reply_bytes_ >= kWindowBytes;
    if (!full && !std::exchange(reading_, true)) port_.Read();
  } else if (pending_.empty()) {
    phase_ = Phase::kFinished;
    sequences_.Clear();
    port_.Finish(model_, ending_);
  }
}

void Stream::Start() {
  Update([] {});
}

Status Stream::Bind(std::string_view model) {
  if (model.empty()) return Invalid("a stream's first message needs the model's name");
  model_ = model;
  RONDO_ASSIGN(const std::shared_ptr<const Version> version, runtime_.Find(model));
  return CheckStreamable(*version->model);
}

void Stream::Enqueue(StreamMessage message) {
  request_bytes_ += message.bytes;
  pending_.emplace_back(
      PendingMessage::Context{runtime_, options_.limits, model_, sequences_, quota_},
      std::move(message), options_.now());
}

void Stream::Received(StreamMessage message) {
  Update([&] {
    reading_ = false;
    if (phase_ != Phase::kOpen) return;
    const Status bound = model_.empty() ? Bind(message.model) : Status();
    bound ? Enqueue(std::move(message)) : Abort(bound.error());
  });
}

void Stream::EndInput() {
  Update([&] {
    if (phase_ == Phase::kOpen) phase_ = Phase::kInputEnded;
  });
}

void Stream::Written() {
  Update([&] {
    writing_ = false;
    Pop();
  });
}

void Stream::Cancel() {
  Update([&] { Abort({Code::kCancelled, "the stream was cancelled, or its deadline passed"}); });
}

void Stream::HandOver() {
  Update([&] {
    if (phase_ != Phase::kOpen) return;
    phase_ = Phase::kHandingOver;
    ending_ = Fail(Code::kUnavailable, "the server is shutting down; resume on another");
    DropWaiting();
  });
}

void Stream::ExpireIdle() {
  Update([&] { sequences_.ExpireIdle(options_.now()); });
}

void Stream::Abort(Error error) {
  if (std::exchange(phase_, Phase::kFailed) != Phase::kFailed) {
    ending_ = std::unexpected(std::move(error));
  }
  abandoned_ = true;
  DropWaiting();
}

void Stream::DropWaiting() {
  for (; pending_.size() > begun_; pending_.pop_back()) {
    request_bytes_ -= pending_.back().request_bytes();
  }
}

void Stream::BeginMessages() {
  while (begun_ < pending_.size() && reply_bytes_ < kWindowBytes &&
         (running_ == 0 || !pending_[begun_].MustWait())) {
    Begin(pending_[begun_++]);
  }
}

void Stream::Begin(PendingMessage& pending) {
  std::vector<Job> jobs = pending.Begin(options_.now());
  reply_bytes_ += pending.reply_bytes();
  if (jobs.empty()) return pending.Settle(options_.now());
  ++running_;
  for (size_t index = 0; index < jobs.size(); ++index) {
    Job& job = jobs[index];
    job.abandoned = [this] { return abandoned_.load(); };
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
  while (!writing_ && begun_ > 0 && !pending_.front().running()) {
    if (phase_ == Phase::kFailed) {
      Pop();
      continue;
    }
    StreamReply& reply = pending_.front().reply();
    reply.handover = to_hand_over_.has_value();
    if (reply.handover) {  // A sequence that gave no snapshot resumes from an earlier one.
      reply.errors.clear();
      reply.accepted = {};
    }
    writing_ = true;
    port_.Write(model_, reply);
  }
}

void Stream::Pop() {
  request_bytes_ -= pending_.front().request_bytes();
  reply_bytes_ -= pending_.front().reply_bytes();
  pending_.pop_front();
  --begun_;
}

bool Stream::HandOverSome() {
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
  return !ids->empty();
}

}  // namespace rondo
