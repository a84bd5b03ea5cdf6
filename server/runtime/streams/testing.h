// A stream's client in the same process, for tests.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/testing/problem.h"
#include "server/runtime/streams/streams.h"
#include "server/runtime/testing.h"

namespace rondo::testing {

// A snapshot that owns its bytes.
struct Saved {
  uint32_t format = Snapshot::kFormat;
  std::string hash;
  int64_t position = 0;
  std::vector<Tensor> state;
};

// A message that owns what it shows.
struct Draft {
  std::string model = "random";
  std::vector<SequenceId> opens;
  std::optional<Tensor> h0, c0;
  std::map<SequenceId, Saved> imports;
  std::vector<SequenceId> forks, parents;
  std::vector<SequenceId> chunks;
  std::vector<int64_t> positions, lengths;
  std::optional<Tensor> x;
  std::vector<SequenceId> exports, closes;
};

struct Answer {
  // "CODE: message" of the refusal or of each error, and nothing where all is well.
  std::string Complaints() const;

  Status accepted;
  std::vector<float> y;
  std::map<SequenceId, Saved> snapshots;
  std::map<SequenceId, Error> errors;
  bool handover = false;
  int64_t batch_size = 0;
  std::shared_ptr<const void> batch;  // Answers of one batch have the same.
};

// One thread uses it. Its stream is cancelled when it goes.
class Caller : private Stream::Transport {
 public:
  explicit Caller(Streams& streams);
  ~Caller() override;

  Stream& stream() const { return *stream_; }
  bool may_send();
  int64_t expiries() const { return expiries_; }

  // Each waits for the stream's part.
  void Send(Draft draft);
  Answer Receive();
  Answer Ask(Draft draft);
  // Passes over any replies.
  Status Ending();

 private:
  void Read() override;
  void Write(std::string_view model, StreamReply& reply) override;
  void CountExpiries(std::string_view /*model*/, int64_t count) override { expiries_ += count; }
  void Finish(std::string_view model, const Status& status) override;

  Streams& streams_;
  std::atomic<int64_t> expiries_ = 0;
  std::mutex mutex_;  // Guards the three below.
  bool reading_ = false;
  std::optional<Answer> written_;
  std::optional<Status> ending_;
  std::condition_variable changed_;
  std::shared_ptr<Stream> stream_;
};

// Random sequences of a bare stack from zero states, and the reference's outputs for them. A
// sequence's id is its index.
class Script {
 public:
  struct Chunk {
    SequenceId id = 0;
    int64_t position = 0, length = 0;
    std::optional<SequenceId> as;  // Where it goes to a sequence of another id.
  };

  Script(const Model& model, const std::vector<int64_t>& lengths);

  Draft Feed(const std::vector<Chunk>& chunks, Draft draft = {}) const;

  // Each says what misses the bounds of the model's precision, and is empty where all is well.
  std::string Misses(const Answer& answer, const std::vector<Chunk>& chunks) const;
  std::string MissesLastState(const Saved& saved, SequenceId id) const;

  // The same for a message that it feeds, and then asks.
  std::string Play(Caller& caller, const std::vector<Chunk>& chunks, Draft draft = {}) const;

 private:
  Problem problem_;
  std::vector<reference::Outputs> solved_;
};

class StreamsTest : public DevicesTest {
 protected:
  static constexpr Seconds kIdleLimit{10};

  void SetUp() override;

  // A small LSTM, whose weights and hash follow from its version.
  static Model Lstm(int64_t version = 1);
  void Wait(Seconds time) { now_ += std::chrono::ceil<Clock::duration>(time).count(); }
  int64_t UsedSlots() const;

  const Model lstm_ = Lstm();
  const Script script_{lstm_, {40, 40, 40}};
  const Version* version_ = nullptr;  // Of lstm_.
  std::unique_ptr<Streams> streams_;

 private:
  std::atomic<Clock::rep> now_ = 0;
};

}  // namespace rondo::testing
