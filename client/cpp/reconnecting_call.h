// Carries one stream's requests over as many calls as it takes.
#pragma once

#include <grpcpp/alarm.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/call_transport.h"
#include "client/cpp/connections.h"
#include "client/cpp/replay_log.h"

namespace rondo {

// Any thread may call it. A call begins when a request needs one. It first restores the sequences,
// and only once that has succeeded carries the requests that have no reply. A request counts as
// answered once the snapshots that are due after it have come too.
class ReconnectingCall final : private CallTransport::Owner {
 public:
  ReconnectingCall(std::shared_ptr<Connections> connections, std::string model,
                   const StreamOptions& options);
  ~ReconnectingCall();

  // An empty request to fill and send, which may have the memory of an earlier one.
  v1::StreamRequest TakeSpare();
  void Send(v1::StreamRequest request, Stream::Callback done);
  void Wait();
  void Cancel();
  int64_t resumptions() const { return resumptions_; }
  bool uses_shared_memory() const { return uses_shared_memory_; }

 private:
  struct Call;

  struct Pending {
    // Makes that its request, and postpones the stream's own exports but for so many.
    void KeepExports(v1::StreamRequest planned, int64_t count);

    std::shared_ptr<v1::StreamRequest> request;
    int wanted = 0;  // How many of its exports are the caller's.
    size_t bytes = 0;
    Stream::Callback done;
    std::optional<Error> refusal;  // An empty message then keeps its place.
    // The stream's own exports that follow its reply. Later requests wait for them.
    std::vector<SequenceId> postponed;
  };

  // These are called with the lock held.
  void Connect();
  void Write() override;
  // Returns whether it has sent a message.
  bool WriteOne();
  void NoteRestored(const v1::StreamResponse& response);
  // Returns whether `response` is now the whole answer to the first request.
  bool Complete(v1::StreamResponse& response);
  bool RetriesWithoutExports(const Error& refusal);
  Pending Pop();
  bool ShrinkRestoration(const Call& call, const Error& error);
  bool IsPatient() const;
  bool MayRetry(const grpc::Status& status, const Call& call, Error& error);

  void Received(v1::StreamResponse& response) override;
  void Ended(const grpc::Status& status) override;
  std::mutex& mutex() override { return mutex_; }

  const std::shared_ptr<Connections> connections_;
  const std::string model_;
  const std::chrono::duration<double> resume_timeout_;
  std::atomic<int64_t> resumptions_ = 0;
  std::atomic<bool> uses_shared_memory_ = false;

  std::mutex mutex_;  // Guards all below, and the call's own state.
  std::condition_variable changed_;
  ReplayLog log_;
  std::deque<Pending> pending_;
  size_t pending_bytes_ = 0;
  std::unique_ptr<Call> call_;
  std::unique_ptr<grpc::Alarm> pause_;
  bool idle_ = true;  // With no call, and none to come.
  bool delivering_ = false, closing_ = false, cancelled_ = false;
  bool has_had_reply_ = false;
  // Since the last reply to a request.
  int failures_ = 0, refusals_ = 0;
  std::chrono::steady_clock::time_point first_failure_;
  int64_t restoration_bytes_ = kRestorationBytes;
};

}  // namespace rondo
