// The socket through which Rondo's own clients share memory. docs/shared-memory.md has the rules.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "files/descriptor.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/link/tickets.h"
#include "server/rpc/server_context.h"

namespace rondo {

// Each link has a thread that waits on its socket. Only that thread touches the client's files,
// since even closing one can take as long as the client likes.
//
// Any thread may call it. The context outlives it, and has blocks.
class Links {
 public:
  struct Options {
    int64_t max_links = 0;
    int64_t max_per_caller = 0;  // Zero for no limit of its own.
  };

  static Result<std::unique_ptr<Links>> Start(const Options& options, ServerContext& server);
  // Closes every link, and waits for its streams to end.
  ~Links();

  void Invite(const std::string& caller, v1::ShareMemoryResponse& invitation);

 private:
  Links(const Options& options, ServerContext& server);

  void Accept();
  void Serve(Descriptor socket);
  // Returns the caller, who then has one more link.
  std::optional<Tickets::Ticket> Admit(const Descriptor& socket);

  const Options options_;
  ServerContext& server_;
  const std::string name_;
  const Descriptor listening_;
  Tickets tickets_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::set<int> sockets_;
  std::map<std::string, int64_t> by_caller_;
  int64_t threads_ = 0, links_ = 0;  // The other threads have seen no good ticket.
  bool stopping_ = false;
  std::jthread accepting_;
};

}  // namespace rondo
