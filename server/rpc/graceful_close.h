// Closes a server's connections without losing the end of what it has written.
//
// After a GOAWAY, gRPC closes a socket as soon as the kernel has taken the last reply. The client's
// next ping or window update then draws a reset, which discards what was still on its way. So a
// connection stays open, and is read, until its client closes it or has had time to read all.
#pragma once

#include <memory>

#include "server/rpc/intake.h"

namespace grpc {
class ServerBuilder;
}  // namespace grpc

namespace rondo {

// Any thread may call it.
class GracefulClose {
 public:
  // The connections tell the intake what they receive, and with `find_users` whose they are.
  GracefulClose(std::shared_ptr<Intake> intake, bool find_users);

  // The server's connections close this way. Until then they are among the OpenConnections.
  void Attach(grpc::ServerBuilder& builder) const;

 private:
  class SocketWrapper;

  std::shared_ptr<SocketWrapper> engine_;
};

}  // namespace rondo
