// What carries one Stream call: gRPC, or a link of shared memory.
#pragma once

#include <grpcpp/support/status.h>

#include <memory>
#include <mutex>

#include "rondo/v1/rondo.pb.h"

namespace rondo {

// It is made and called with its owner's lock held, and calls the owner only from other threads.
class CallTransport {
 public:
  class Owner {
   public:
    // With the lock held, where the transport may have become ready.
    virtual void Write() = 0;
    // These two come without it, one at a time. The second is the last, and destroys the transport.
    virtual void Received(v1::StreamResponse& response) = 0;
    virtual void Ended(const grpc::Status& status) = 0;

    virtual std::mutex& mutex() = 0;

   protected:
    ~Owner() = default;
  };

  virtual ~CallTransport() = default;

  // Whether it takes a Send or an EndInput now.
  virtual bool ready() const = 0;
  virtual void Send(std::shared_ptr<const v1::StreamRequest> request) = 0;
  virtual void EndInput() = 0;
  virtual void Cancel() = 0;

  virtual bool uses_shared_memory() const = 0;
};

}  // namespace rondo
