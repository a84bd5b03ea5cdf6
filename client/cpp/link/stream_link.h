// The client's end of a link that carries streams.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "client/cpp/call_transport.h"
#include "client/cpp/link/socket.h"
#include "proto/link/link_end.h"

namespace rondo {

// It closes once it has had no stream for a while. Any thread may call it.
class StreamLink final : public link::LinkEnd {
 public:
  // Null where anything fails.
  static std::shared_ptr<StreamLink> Open(const v1::ShareMemoryResponse& invitation);

  StreamLink(Descriptor socket, SharedBlock rings, Descriptor doorbell);

  // With those that are promised.
  int64_t streams() const { return streams_; }
  // Promises a stream, unless it has closed or is full. StartCall has to follow.
  bool Promise();
  // Null where it has closed meanwhile.
  std::unique_ptr<CallTransport> StartCall(const std::string& token, CallTransport::Owner& owner);

 private:
  class Transport;

  bool Take(const link::Piece& piece) override;
  bool TakeFrame(const link::FrameHeader& header, std::string_view bytes);
  void OnDoorbell() override;
  void Tend(std::chrono::steady_clock::time_point now) override;
  void OnClosed() override;
  bool HasStreams() const override { return false; }  // They end as it closes.

  // Ends a call at once, and ignores what else comes for it.
  void End(uint32_t number, const grpc::Status& status);

  const Descriptor socket_;
  const SharedBlock block_;
  const Descriptor server_doorbell_;

  std::mutex mutex_;  // Guards the three below, and changes of the fourth.
  std::unordered_map<uint32_t, Transport*> calls_;  // Until their finish. Null for one that ended.
  uint32_t last_number_ = 0;
  bool refuses_ = false;
  std::atomic<int64_t> streams_ = 0;

  // These are for its own thread.
  std::string pieces_;
  bool heard_ = true;  // Since it was last tended.
  std::chrono::steady_clock::time_point last_heard_;
  std::optional<std::chrono::steady_clock::time_point> pinged_;
  std::string cause_ = "the link of shared memory has impossible contents";
};

}  // namespace rondo
