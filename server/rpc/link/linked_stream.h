// Carries one stream's messages between a link and the runtime.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "proto/link/link_end.h"
#include "server/rpc/held_bytes.h"
#include "server/rpc/stream_transport.h"

namespace rondo {

// Its link owns it, and calls it on the link's own thread.
class LinkedStream final : public StreamTransport,
                           public std::enable_shared_from_this<LinkedStream> {
 public:
  // What it needs of its link.
  class Carrier : public link::LinkEnd, public Executor {
   public:
    void Execute(Task task) final { Post(std::move(task)); }
    // Sends the last frame, and then lets go of the stream. Any thread may call it.
    virtual void Finish(uint32_t number, const Status& status) = 0;

   protected:
    using LinkEnd::LinkEnd;
  };

  LinkedStream(ServerContext& server, Carrier& link, HeldBytes& held, uint32_t number)
      : StreamTransport(server, {kStreamMethod, "shared_memory"}),
        link_(link),
        held_(held),
        number_(number) {}
  ~LinkedStream() override;

  void Start(const Result<std::string>& caller);

  // A request passes in pieces. False means a breach of the rules.
  bool BeginRequest(size_t size);
  void AddToRequest(std::string_view bytes);
  bool EndInput();

  // Whether its client may have had its last frame.
  bool ended() const { return ended_; }

  void Cancel();
  // Where it holds any requests: drops them, and ends with that error.
  void Shed(const Error& error);

 private:
  // A private copy. It is from malloc, as the intake expects of what it counts.
  struct Request {
    std::shared_ptr<char> bytes;
    size_t size = 0, received = 0;
    int64_t held = 0;
  };

  void Read() override;
  void Write(std::string_view model, StreamReply& reply) override;
  Executor* executor() override { return &link_; }
  void End(const Status& status) override {
    ended_ = true;
    link_.Finish(number_, status);
  }

  void Hold(Request& request, int64_t bytes);
  void Deliver(Request request);
  void DeliverWaiting();
  void Refuse(Error error);
  void StopReading();

  Carrier& link_;
  HeldBytes& held_;
  const uint32_t number_;
  std::shared_ptr<Stream> stream_;
  Request incoming_;
  std::deque<Request> waiting_;
  size_t waiting_bytes_ = 0;
  bool input_ended_ = false;
  // These are for other threads too.
  std::atomic<bool> wants_request_ = false, has_waiting_ = false, reading_ = true, ended_ = false;
};

}  // namespace rondo
