// One bidirectional call: its sequences, the order of its messages, and its back-pressure.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/runtime/runtime.h"
#include "server/runtime/streams/message.h"
#include "server/runtime/streams/pending_message.h"
#include "server/runtime/streams/sequences.h"

namespace rondo {

struct StreamOptions {
  CallLimits limits;
  Seconds idle_limit{300};  // Zero for none.
  std::function<Clock::time_point()> now = Clock::now;
};

// Messages begin in order, each once no earlier one runs on its sequences, and are answered in
// order. It reads no further while it holds a window's worth of messages, or of their bytes.
//
// Any thread may call it. Its jobs share in owning it. The runtime and the options outlive it.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  static constexpr size_t kWindowMessages = 256;
  static constexpr int64_t kWindowBytes = int64_t{8} << 20;

  // The call's transport. The stream is locked during these, so none may call it back at once.
  class Port {
   public:
    virtual ~Port() = default;

    // Asks for one call of Received or of EndInput.
    virtual void Read() = 0;
    // Asks for one call of Written. It may take what the reply holds.
    virtual void Write(std::string_view model, StreamReply& reply) = 0;
    virtual void CountExpiries(std::string_view model, int64_t count) = 0;
    // The last call, with no write pending. The sequences are gone by then.
    virtual void Finish(std::string_view model, const Status& status) = 0;
  };

  Stream(const Runtime& runtime, const StreamOptions& options, Port& port, Quota* quota)
      : runtime_(runtime),
        options_(options),
        port_(port),
        quota_(quota),
        sequences_(options.idle_limit) {}

  void Start();
  void Received(StreamMessage message);
  void EndInput();
  void Written();

  // The client has gone: what has not run yet is dropped.
  void Cancel();
  // Answers the messages that have begun, sends every sequence's snapshot, and ends as unavailable.
  void HandOver();
  void ExpireIdle();

 private:
  enum class Phase : uint8_t { kOpen, kInputEnded, kHandingOver, kFailed, kFinished };

  // Runs `change` under the lock, and then whatever it has made possible.
  void Update(const auto& change);
  Status Bind(std::string_view model);
  void Enqueue(StreamMessage message);
  // Ends with that error, and sends no more replies.
  void Abort(Error error);
  void DropWaiting();
  void BeginMessages();
  void Begin(PendingMessage& pending);
  void Record(PendingMessage& pending, size_t job, Result<Outcome> outcome);
  void WriteReply();
  void Pop();
  // Returns whether any sequence was left.
  bool HandOverSome();

  const Runtime& runtime_;
  const StreamOptions& options_;
  Port& port_;
  Quota* quota_;
  std::atomic<bool> abandoned_ = false;

  std::mutex mutex_;  // Guards all below.
  Phase phase_ = Phase::kOpen;
  Status ending_;
  std::string model_;
  Sequences sequences_;
  std::deque<PendingMessage> pending_;  // Until their replies are written.
  size_t begun_ = 0;                    // How many of them, from the front.
  size_t running_ = 0;
  int64_t request_bytes_ = 0, reply_bytes_ = 0;
  bool reading_ = false, writing_ = false;
  std::optional<std::vector<SequenceId>> to_hand_over_;
};

}  // namespace rondo
