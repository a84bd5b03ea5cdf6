// Forward passes that stay on their devices, so that Backward need not compute them again.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "server/runtime/job.h"
#include "server/runtime/loaded_model.h"

namespace rondo {

// It holds its version of the model. Any thread may destroy it, once no job uses it.
class Tape {
 public:
  // Has that call, which has yet to run on that loaded model, keep its pass here.
  Tape(std::shared_ptr<LoadedModel> loaded, Call& forward);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  const std::shared_ptr<LoadedModel>& loaded() const { return loaded_; }
  int64_t bytes() const;

  // Whether its forward pass went by the model's own names.
  bool by_name() const { return forward_.by_name; }
  // The call that spends the tape. `request` has the gradients at the outputs, and no inputs.
  Result<Call> Backward(Request request, const CallLimits& limits);

 private:
  std::shared_ptr<LoadedModel> loaded_;
  Call forward_;  // Without a stack's inputs, and with its own copy of a graph's.
  TensorView x_;  // A stack's, without its bytes.
  Tensor lengths_;
  std::unique_ptr<KeptPass> pass_;
};

// The tapes that wait for their Backward. Any thread may call it.
class Tapes {
 public:
  struct Options {
    int64_t max_bytes = int64_t{1} << 30;
    int64_t max_bytes_per_caller = 0;  // Zero for no limit of its own.
    Seconds max_age{60};
    std::function<Clock::time_point()> now = Clock::now;
  };

  explicit Tapes(Options options) : options_(std::move(options)) {}

  // Returns its handle, or nothing where it is too large. The oldest make room, the caller's own
  // where the caller is past its share.
  std::string Keep(std::string_view caller, std::shared_ptr<Tape> tape);

  // Checks a backward call of that tape, and only then gives the tape up to it.
  Result<std::pair<std::shared_ptr<Tape>, Call>> Spend(std::string_view caller,
                                                       const std::string& handle,
                                                       std::string_view model, Request request,
                                                       const CallLimits& limits);
  void Expire();

  int64_t size() const;
  int64_t bytes() const;

 private:
  struct Entry {
    std::string handle, caller;
    std::shared_ptr<Tape> tape;
    int64_t bytes = 0;
    Clock::time_point kept;
  };
  using Position = std::list<Entry>::iterator;

  // These are called with the lock held.
  Position Remove(Position entry);
  void RemoveExpired();

  const Options options_;
  mutable std::mutex mutex_;  // Guards all below.
  std::list<Entry> entries_;  // The oldest first.
  std::unordered_map<std::string, Position> by_handle_;
  std::unordered_map<std::string, int64_t> callers_bytes_;
  int64_t bytes_ = 0;
};

}  // namespace rondo
