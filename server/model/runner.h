// The interface of what runs a model on a device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include "base/host_memory.h"
#include "kernels/resumable.h"
#include "server/model/call.h"

namespace rondo {

// It belongs to its back end's thread, but for the functions that do not touch the back end. From
// batch to batch it keeps only its slots' states.
class ModelRunner {
 public:
  virtual ~ModelRunner() = default;

  // Comes first, on another thread: the slow part of loading. It fails with kUnimplemented where
  // the back end cannot run the model.
  virtual Status Compile() { return {}; }
  // Comes next: puts the model on the back end, which records any failure, and warms it.
  virtual Resumable Load() = 0;

  // Any thread may ask, and gets a quick answer: whether the call can join a batch now. If not,
  // Prepare makes it so, on one other thread, and may take long. Both may set its preparation.
  virtual Result<bool> Ready(Call& /*call*/) { return true; }
  virtual Status Prepare(Call& /*call*/, const std::function<bool()>& /*abandoned*/) { return {}; }

  // On the thread that has received it, stages a call that the runner has a quicker way for.
  virtual void Stage(Call& /*call*/) {}
  // Issues such calls, within their `most_rows`, as one batch, and moves their slots on unless the
  // back end records a failure. It waits for nothing. Returns false, having done nothing, where
  // they need to Run after all.
  virtual bool Launch(std::span<const Call* const> /*calls*/) { return false; }

  // Runs calls that `CanShareBatch` as one batch, and fills in a reply for each. The replies hold
  // only if the back end then finishes without an error, and only then has any slot changed.
  virtual Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) = 0;

  // Which kernel serves such a batch.
  virtual std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const = 0;
  // The same for these calls as one batch.
  virtual std::string_view KernelFor(std::span<const Call* const> calls) const {
    int64_t batch = 0, steps = 0;
    for (const Call* call : calls) {
      batch += call->batch();
      steps = std::max(steps, call->steps);
    }
    return kernel(calls[0]->pass, batch, steps);
  }

  // For people: how a step of so many streams is computed, in lines of text. The call has no rows,
  // and a graph's has been prepared for its shapes.
  virtual Resumable Explain(const Call& call, int64_t streams, std::string& text) = 0;
};

Status WithinMemory(const auto& work) try { return work(); } catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

inline std::unexpected<Error> Abandoned() {
  return Fail(Code::kCancelled, "the call was cancelled, or its deadline passed");
}

// Weight gradients and kept passes are of a whole batch, so a call with either runs alone.
inline bool CanShareBatch(const Call& a, const Call& b) {
  return a.pass == b.pass && a.token_ids == b.token_ids && a.preparation == b.preparation &&
         !a.weight_gradients && !b.weight_gradients && a.kept == nullptr && b.kept == nullptr &&
         !a.graph_pass && !b.graph_pass && !a.staged == !b.staged &&
         (!a.staged || a.reply_type == b.reply_type);
}

// Runs `work`, and adds to `bytes` what it leaves in use. Other work takes its turn at each pause.
Resumable CountingBytes(Resumable work, const auto& pool, int64_t& bytes) {
  bytes -= pool.bytes_in_use();
  for (const Pause pause : work) {
    bytes += pool.bytes_in_use();
    co_yield pause;
    bytes -= pool.bytes_in_use();
  }
  bytes += pool.bytes_in_use();
}

}  // namespace rondo
