#include "server/runtime/tapes.h"

#include <algorithm>

#include "base/model_name.h"
#include "base/text.h"
#include "server/model/bindings.h"
#include "server/model/gradients/graph_pass.h"
#include "server/model/gradients/passes.h"
#include "server/runtime/device.h"
#include "server/runtime/handles.h"

namespace rondo {
namespace {

// What a tape holds on the host, besides its lengths, is counted as this much.
constexpr int64_t kHostBytes = 16 << 10;

}  // namespace

Tape::Tape(std::shared_ptr<LoadedModel> loaded, Call& forward)
    : loaded_(std::move(loaded)),
      forward_(forward),
      lengths_(Tensor::FromIntegers({forward.batch()}, forward.lengths)) {
  forward.kept = &pass_;
  forward_.inputs.clear();
  forward_.owned = nullptr;
  if (!forward.graph_pass) {
    x_ = {forward.input("x")->type, forward.input("x")->shape};
    return;
  }
  forward_.graph_pass = std::make_shared<GraphPass>(*forward.graph_pass);
  forward_.graph_pass->OwnInputs();
}

Tape::~Tape() { loaded_->device().Dispose(std::move(pass_)); }

int64_t Tape::bytes() const {
  int64_t bytes = std::max<int64_t>(pass_->bytes, 0) + 4 * std::ssize(lengths_.bytes) + kHostBytes;
  if (!forward_.graph_pass) return bytes;
  for (const TensorView& input : forward_.graph_pass->inputs) bytes += std::ssize(input.bytes);
  return bytes;
}

Result<Call> Tape::Backward(Request request, const CallLimits& limits) {
  const Model& model = loaded_->model();
  Call call = forward_;
  if (call.graph_pass) {
    call.graph_pass = std::make_shared<GraphPass>(*call.graph_pass);
    RONDO_TRY(AskForGradients(model, request, call));
    RONDO_TRY(CheckSeeds(model, *call.graph_pass, *static_cast<const PassRun&>(*pass_).compiled));
  } else {
    request.x = x_;
    request.lengths = lengths_.view();
    request.batch_first = forward_.batch_first;
    RONDO_ASSIGN(call, CheckStackBackward(model, std::move(request), by_name(), limits));
  }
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
  const Model& own = tape->loaded()->model();
  const ModelName named = ModelName::Parse(model);
  if (named.model != own.name)
    return Invalid("the tape is of model {}, not of {}", Quoted(own.name), Quoted(model));
  if (!named.version.empty() && named.version != std::to_string(own.version))
    return Invalid("the tape is of version {}, not of {}", own.version, Quoted(model));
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
