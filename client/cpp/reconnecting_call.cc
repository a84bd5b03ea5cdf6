#include "client/cpp/reconnecting_call.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "client/cpp/server_errors.h"
#include "client/cpp/snapshot_fetch.h"
#include "client/cpp/transports.h"

namespace rondo {
namespace {

// Of the requests that have no reply, before Send waits.
constexpr size_t kWindowRequests = 1024;
constexpr size_t kWindowBytes = 32 << 20;

// A server that has never answered is most likely a wrong address.
constexpr std::chrono::duration<double> kFirstPatience(1);
// How many calls may refuse a sequence, as for its version, before it is given up.
constexpr int kMostRefusals = 6;
// Of the snapshots that the stream adds to a caller's request, and of those in a message of its
// own.
constexpr int64_t kAddedBytes = 256 << 10, kFetchedBytes = 4 << 20;

thread_local bool in_callback = false;

void Deliver(Stream::Callback done, Result<StreamReply> reply) {
  const bool outer = std::exchange(in_callback, true);
  done(std::move(reply));
  in_callback = outer;
}

Error Cancelled() { return {Code::kCancelled, "the stream was cancelled"}; }

}  // namespace

struct ReconnectingCall::Call {
  // For a call that has gone past what the log can make again. Nothing more of it is read.
  void Abandon() {
    abandoned = true;
    writable = false;
    transport->Cancel();
  }

  std::shared_ptr<const Connection> connection;
  std::unique_ptr<CallTransport> transport;
  std::deque<v1::StreamRequest> own;  // The stream's own messages, which go first.
  size_t restoring = 0;               // Messages that have no response.
  std::map<SequenceId, Error> unrestored;
  std::optional<Error> refusal;        // Of a whole message of the stream's own.
  size_t written = 0;                  // Of the pending requests.
  std::optional<SnapshotFetch> fetch;  // For the first pending request.
  bool writable = true, restored = false, abandoned = false;
};

void ReconnectingCall::Pending::KeepExports(v1::StreamRequest planned, int64_t count) {
  const auto kept = static_cast<int>(std::min<int64_t>(wanted + count, planned.exports_size()));
  postponed.insert(postponed.end(), planned.exports().begin() + kept, planned.exports().end());
  planned.mutable_exports()->Truncate(kept);
  request = std::make_shared<v1::StreamRequest>(std::move(planned));
}

ReconnectingCall::ReconnectingCall(std::shared_ptr<Connections> connections, std::string model,
                                   const StreamOptions& options)
    : connections_(std::move(connections)),
      model_(std::move(model)),
      resume_timeout_(options.resume_timeout),
      log_(options) {}

ReconnectingCall::~ReconnectingCall() {
  Wait();
  std::unique_lock lock(mutex_);
  closing_ = true;
  Write();
  changed_.wait(lock, [&] { return idle_; });
}

v1::StreamRequest ReconnectingCall::TakeSpare() {
  const std::scoped_lock lock(mutex_);
  return log_.TakeSpare();
}

void ReconnectingCall::Send(v1::StreamRequest request, Stream::Callback done) {
  request.set_model(model_);
  const size_t bytes = request.ByteSizeLong();
  const int wanted = request.exports_size();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return in_callback || (pending_.size() < kWindowRequests && pending_bytes_ < kWindowBytes);
  });
  log_.Plan(request);
  pending_bytes_ += bytes;
  pending_.push_back({.wanted = wanted, .bytes = bytes, .done = std::move(done)});
  pending_.back().KeepExports(std::move(request), log_.SnapshotsWithin(kAddedBytes));
  idle_ ? Connect() : Write();
}

void ReconnectingCall::Wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return pending_.empty() && !delivering_; });
}

void ReconnectingCall::Cancel() {
  const std::scoped_lock lock(mutex_);
  cancelled_ = true;
  if (call_) call_->transport->Cancel();
}

void ReconnectingCall::Connect() {
  idle_ = false;
  uses_shared_memory_ = false;
  call_ = std::make_unique<Call>(connections_->ForStream());
  call_->transport = StartCall(connections_->links(), *call_->connection, *this);
  if (cancelled_) return call_->transport->Cancel();
  std::ranges::move(log_.Restoration(restoration_bytes_), std::back_inserter(call_->own));
  call_->restoring = call_->own.size();
  call_->restored = call_->own.empty();
  Write();
}

void ReconnectingCall::Write() {
  if (!call_ || cancelled_) return;
  while (call_->writable && call_->transport->ready() && WriteOne())
    uses_shared_memory_.store(call_->transport->uses_shared_memory(), std::memory_order_relaxed);
}

bool ReconnectingCall::WriteOne() {
  Call& call = *call_;
  const auto send = [&](v1::StreamRequest own) {
    own.set_model(model_);
    call.transport->Send(std::make_shared<v1::StreamRequest>(std::move(own)));
  };
  if (!call.own.empty()) {
    send(std::move(call.own.front()));
    call.own.pop_front();
    return true;
  }
  if (call.restored && call.written < pending_.size()) {
    if (call.written > 0 && !pending_[call.written - 1].postponed.empty()) return false;
    const Pending& next = pending_[call.written++];
    next.refusal ? send({}) : call.transport->Send(next.request);
    return true;
  }
  if (closing_) {
    call.writable = false;
    call.transport->EndInput();
  }
  return false;
}

void ReconnectingCall::NoteRestored(const v1::StreamResponse& response) {
  Call& call = *call_;
  if (response.has_refusal()) call.refusal = FromProto(response.refusal());
  for (const v1::SequenceError& failed : response.errors()) {
    call.unrestored.emplace(failed.id(), FromProto(failed.error()));
  }
  if (--call.restoring > 0) return;
  if (call.refusal || !call.unrestored.empty()) return call.Abandon();
  call.restored = true;
  ++resumptions_;
  Write();
}

// The stream's own exports may have been what was too much.
bool ReconnectingCall::RetriesWithoutExports(const Error& refusal) {
  Pending& first = pending_.front();
  if (!IsPastLimit(refusal) || first.request->exports_size() == first.wanted) return false;
  first.KeepExports(*first.request, 0);
  --call_->written;
  if (call_->written > 0) call_->Abandon();
  return true;
}

bool ReconnectingCall::Complete(v1::StreamResponse& response) {
  Call& call = *call_;
  const Pending& first = pending_.front();
  log_.Measure(response);
  if (!call.fetch) {
    if (response.has_refusal()) return !RetriesWithoutExports(FromProto(response.refusal()));
    if (first.postponed.empty()) return true;
    call.fetch.emplace(std::exchange(response, {}), first.postponed);
  } else if (const Status taken = call.fetch->Take(response); !taken) {
    call.refusal = taken.error();
    call.Abandon();
    return false;
  }
  if (!call.fetch->done()) {
    call.own.push_back(call.fetch->Ask(log_.SnapshotsWithin(kFetchedBytes)));
    return false;
  }
  response = std::move(*call.fetch).Finish();
  call.fetch.reset();
  return true;
}

ReconnectingCall::Pending ReconnectingCall::Pop() {
  Pending first = std::move(pending_.front());
  pending_.pop_front();
  pending_bytes_ -= first.bytes;
  failures_ = refusals_ = 0;
  restoration_bytes_ = kRestorationBytes;
  return first;
}

void ReconnectingCall::Received(v1::StreamResponse& response) {
  std::unique_lock lock(mutex_);
  has_had_reply_ = true;
  // During a fetch, a handover is ahead by a request that is to be sent again.
  if (call_->abandoned || (response.handover() && call_->fetch)) return;
  if (response.handover()) return log_.TakeHandover(response);
  if (call_->restoring > 0) return NoteRestored(response);
  if (call_->written == 0) return call_->transport->Cancel();  // It answers nothing.
  if (!Complete(response)) return Write();
  --call_->written;
  Pending answered = Pop();
  Write();
  if (answered.refusal) log_.Drop(*answered.request);
  Result<StreamReply> reply =
      answered.refusal ? std::unexpected(*answered.refusal)
                       : log_.Settle(std::move(answered.request), answered.wanted, response);
  delivering_ = true;
  lock.unlock();
  Deliver(std::move(answered.done), std::move(reply));
  lock.lock();
  delivering_ = false;
  changed_.notify_all();
}

// Where a message was past a limit of the server, and can be smaller.
bool ReconnectingCall::ShrinkRestoration(const Call& call, const Error& error) {
  const bool past_limit = IsPastLimit(call.refusal.value_or(error)) ||
                          std::ranges::any_of(call.unrestored | std::views::values, IsPastLimit);
  if (restoration_bytes_ == 1 || !past_limit) return false;
  restoration_bytes_ /= 4;
  return true;
}

bool ReconnectingCall::IsPatient() const {
  const std::chrono::duration<double> patience =
      has_had_reply_ ? resume_timeout_ : std::min(resume_timeout_, kFirstPatience);
  return std::chrono::steady_clock::now() - first_failure_ < patience;
}

// Also makes `error` the real cause, and gives up what stands in the way of the next call.
bool ReconnectingCall::MayRetry(const grpc::Status& status, const Call& call, Error& error) {
  if (cancelled_) {
    error = Cancelled();
    return false;
  }
  if (!call.restored && ShrinkRestoration(call, error)) return true;
  if (call.refusal || (!call.restored && IsBusy(error))) {
    error = call.refusal.value_or(error);
    return IsBusy(error) && IsPatient();
  }
  if (IsTooLarge(status) && call.written > 0) {
    const auto size = [](const Pending& of) { return of.refusal ? 0 : of.request->ByteSizeLong(); };
    Pending& largest = *std::ranges::max_element(pending_, {}, size);
    largest.postponed.clear();
    return !std::exchange(largest.refusal, error);
  }
  for (const auto& [id, cause] : call.unrestored) error = cause;
  if (!call.unrestored.empty() && error.code != Code::kResourceExhausted &&
      ++refusals_ >= kMostRefusals) {
    for (const auto& [id, cause] : call.unrestored) {
      if (cause.code != Code::kResourceExhausted) log_.Lose(id, cause);
    }
    return true;
  }
  return (!call.unrestored.empty() || error.code == Code::kUnavailable ||
          error.code == Code::kCancelled || IsShed(error)) &&
         IsPatient();
}

void ReconnectingCall::Ended(const grpc::Status& status) {
  std::unique_lock lock(mutex_);
  std::unique_ptr<Call> call = std::move(call_);
  if (!status.ok()) connections_->Avoid(*call->connection);
  Error error = call->connection->ErrorOf(
      status.ok() ? grpc::Status(grpc::UNAVAILABLE, "it ended the stream") : status);
  if (!pending_.empty() && failures_++ == 0) first_failure_ = std::chrono::steady_clock::now();
  const bool retries = !pending_.empty() && MayRetry(status, *call, error);
  call.reset();
  if (retries) {
    // From no pause at all to about half a second.
    const std::chrono::milliseconds pause(4 * ((1 << std::min(failures_ - 1, 7)) - 1));
    pause_ = std::make_unique<grpc::Alarm>();
    return pause_->Set(std::chrono::system_clock::now() + pause, [this](bool /*expired*/) {
      const std::scoped_lock again(mutex_);
      Connect();
    });
  }
  delivering_ = true;
  for (size_t count = pending_.size(); count > 0; --count) {
    Pending failed = Pop();
    log_.Drop(*failed.request);
    lock.unlock();
    Deliver(std::move(failed.done), std::unexpected(failed.refusal.value_or(error)));
    lock.lock();
  }
  delivering_ = false;
  idle_ = true;
  if (!pending_.empty()) Connect();
  changed_.notify_all();
}

}  // namespace rondo
