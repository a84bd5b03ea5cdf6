// One bidirectional call: its sequences, the order of its messages, and its back-pressure.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/runtime/runtime.h"
#include "server/runtime/streams/duplex_call.h"
#include "server/runtime/streams/joined_calls.h"
#include "server/runtime/streams/message.h"
#include "server/runtime/streams/pending_message.h"
#include "server/runtime/streams/sequences.h"

namespace rondo {

struct StreamOptions {
  CallLimits limits;
  Seconds idle_limit{300};  // Zero for none.
  std::function<Clock::time_point()> now = Clock::now;
  // Returns at once. Without it, a snapshot needs a version that is on a device.
  std::function<void(VersionRequest)> load_version;
};

// Messages begin in order, each once no earlier one runs on its sequences and its snapshots'
// versions are loaded. They are answered in order. Where several wait that only feed the same
// sequences, they share a job. If that fails, it has changed nothing, and they run one by one.
//
// Any thread may call it. Its jobs share in owning it. The runtime and the options outlive it.
class Stream final : public DuplexCall, public std::enable_shared_from_this<Stream> {
 public:
  // The call's transport. The stream is locked during these, so none may call it back at once.
  class Transport {
   public:
    virtual ~Transport() = default;

    // Asks for one call of Received or of EndInput.
    virtual void Read() = 0;
    // Asks for one call of Written or WrittenAtOnce. It may take what the reply holds, until then.
    virtual void Write(std::string_view model, StreamReply& reply) = 0;
    virtual void CountExpiries(std::string_view model, int64_t count) = 0;
    // The last call, with no write pending. The sequences are gone by then.
    virtual void Finish(std::string_view model, const Status& status) = 0;
    // The thread that receives all its messages, if there is one.
    virtual Executor* executor() { return nullptr; }
  };

  Stream(const Runtime& runtime, const StreamOptions& options, Transport& transport, Quota* quota)
      : runtime_(runtime),
        options_(options),
        transport_(transport),
        quota_(quota),
        sequences_(options.idle_limit) {}

  void Received(StreamMessage message);
  // Answers the messages that have begun, sends every sequence's snapshot, and ends as unavailable.
  void HandOver();
  void ExpireIdle();

 private:
  // A message, from its arrival until its reply is written.
  struct Item {
    Item(const Stream& stream, StreamMessage given, Clock::time_point now)
        : message(std::move(given)),
          versions(stream.runtime_, stream.model_, message),
          arrived(now) {}

    StreamMessage message;
    ImportedVersions versions;  // Of its snapshots, until it begins.
    Clock::time_point arrived;
    bool alone = false;  // After a job that it shared has failed.
    std::unique_ptr<PendingMessage> begun;
  };

  // The job that the last few begun messages share. No other begins meanwhile.
  struct Joined {
    JoinedCalls calls;
    std::shared_ptr<LoadedModel> loaded;
    int64_t unwritten_bytes = 0;
  };

  void BeginWork() override;
  Held held() const override { return {pending_.size(), request_bytes_ + reply_bytes_}; }
  bool HasReply() const override { return begun_ > 0 && !pending_.front().begun->running(); }
  void ReadRequest() override { transport_.Read(); }
  void WriteReply() override;
  void PopReply() override;
  void End(const Status& status) override;

  Status Bind(const StreamMessage& first);
  void Enqueue(StreamMessage message);
  void DropWaiting();
  void BeginMessages();
  // Asks for one that is missing, if there is any.
  bool HasVersions(Item& item);
  PendingMessage& Prepare(Item& item);
  void Begin(Item& item);
  // `take` gets the outcome, or the refusal, within an update.
  void SendToDevice(Job job, const auto& take);
  void Submit(Item& item, size_t index, Job job);
  void Record(Item& item, size_t job, Result<Outcome> outcome);
  void Settle(Item& item);
  // Runs the last begun message's only job with those of the next ones. Returns false, and leaves
  // the job as it was, where none can join it.
  bool Join(Job& job);
  // Returns whether the next message has begun, as a part of those calls.
  bool AddNext(JoinedCalls& calls);
  void EndJoined(Result<Outcome> outcome);
  void HandOverSome();

  const Runtime& runtime_;
  const StreamOptions& options_;
  Transport& transport_;
  Quota* quota_;

  // The call's lock guards all below.
  std::string model_, version_;  // The version is that of new sequences, or empty for any.
  Sequences sequences_;
  std::deque<Item> pending_;
  size_t begun_ = 0;  // How many of them, from the front.
  size_t running_ = 0;
  int64_t request_bytes_ = 0, reply_bytes_ = 0;
  std::unique_ptr<Joined> joined_;
  Item* awaits_version_ = nullptr;  // The first that has not begun, or null.
  bool handing_over_ = false;
  std::optional<std::vector<SequenceId>> to_hand_over_;
};

}  // namespace rondo
