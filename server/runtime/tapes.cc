#include "server/runtime/tapes.h"

#include <algorithm>

#include "base/text.h"
#include "server/runtime/device.h"
#include "server/runtime/handles.h"

namespace rondo {
namespace {

// What a tape holds on the host, besides its lengths, is counted as this much.
constexpr int64_t kHostBytes = 16 << 10;

}  // namespace

Tape::Tape(std::shared_ptr<LoadedModel> loaded, Call& forward)
    : loaded_(std::move(loaded)),
      x_{forward.input("x")->type, forward.input("x")->shape},
      lengths_(Tensor::FromIntegers({forward.batch()}, forward.lengths)),
      batch_first_(forward.batch_first) {
  forward.kept = &pass_;
}

Tape::~Tape() { loaded_->device().Dispose(std::move(pass_)); }

int64_t Tape::bytes() const {
  return std::max<int64_t>(pass_->bytes, 0) + 3 * std::ssize(lengths_.bytes) + kHostBytes;
}

Result<Call> Tape::Backward(Request request, const CallLimits& limits) {
  request.pass = Pass::kBackward;
  request.x = x_;
  request.lengths = lengths_.view();
  request.batch_first = batch_first_;
  RONDO_ASSIGN(Call call, Call::Check(loaded_->model(), request, limits));
  call.kept = &pass_;
  return call;
}

Tapes::Position Tapes::Remove(Position entry) {
  bytes_ -= entry->bytes;
  callers_bytes_[entry->caller] -= entry->bytes;
  by_handle_.erase(entry->handle);
  return entries_.erase(entry);
}

void Tapes::RemoveExpired() {
  const Clock::time_point now = options_.now();
  while (!entries_.empty() && now - entries_.front().kept > options_.max_age) {
    Remove(entries_.begin());
  }
}

std::string Tapes::Keep(std::string_view caller, std::shared_ptr<Tape> tape) {
  const int64_t bytes = tape->bytes();
  const int64_t share =
      options_.max_bytes_per_caller > 0 ? options_.max_bytes_per_caller : options_.max_bytes;
  if (bytes > std::min(options_.max_bytes, share)) return {};
  Entry entry{NewHandle(), std::string(caller), std::move(tape), bytes};
  const std::scoped_lock lock(mutex_);
  entry.kept = options_.now();
  int64_t& own = callers_bytes_[entry.caller];
  for (auto at = entries_.begin(); own + bytes > share;) {
    at = at->caller == caller ? Remove(at) : std::next(at);
  }
  while (bytes_ + bytes > options_.max_bytes) Remove(entries_.begin());
  own += bytes;
  bytes_ += bytes;
  const auto added = entries_.insert(entries_.end(), std::move(entry));
  by_handle_[added->handle] = added;
  return added->handle;
}

Result<std::pair<std::shared_ptr<Tape>, Call>> Tapes::Spend(std::string_view caller,
                                                            const std::string& handle,
                                                            std::string_view model, Request request,
                                                            const CallLimits& limits) {
  const std::scoped_lock lock(mutex_);
  RemoveExpired();
  const auto found = by_handle_.find(handle);
  if (found == by_handle_.end() || found->second->caller != caller) {
    return UnknownHandle("tape", handle,
                         "it is spent, too old (--tape-seconds), or pushed out by newer ones "
                         "(--max-tape-bytes); send the inputs again");
  }
  std::shared_ptr<Tape> tape = found->second->tape;
  if (const std::string& own = tape->loaded()->model().name; own != model) {
    return Invalid("the tape is of model {}, not of {}", Quoted(own), Quoted(model));
  }
  RONDO_ASSIGN(Call call, tape->Backward(std::move(request), limits));
  Remove(found->second);
  return std::pair(std::move(tape), std::move(call));
}

void Tapes::Expire() {
  const std::scoped_lock lock(mutex_);
  RemoveExpired();
}

int64_t Tapes::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

int64_t Tapes::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

}  // namespace rondo
