// The HTTP server: its sockets, its threads and its connections.
#pragma once

#include <future>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "server/rpc/certificates.h"
#include "server/rpc/http/session.h"
#include "server/rpc/listen_address.h"

namespace rondo::http {

// One thread at a time may call it.
class Listener {
 public:
  struct Options {
    std::string address;  // HOST:PORT. Port 0 takes a free one.
    std::vector<std::string> allowed_origins;
    int keepalive_seconds = 0, connection_seconds = 0;  // As for gRPC.
  };

  // `certificates` is null without TLS.
  static Result<std::unique_ptr<Listener>> Start(const Options& options,
                                                 const Certificates* certificates,
                                                 ServerContext& context);
  // Drains, and waits until every connection has closed. The streams have been handed over.
  ~Listener();

  // With the port that was really taken.
  const std::vector<std::string>& addresses() const { return addresses_; }

  // Refuses new connections, and closes each of the others once its request is answered.
  void Drain();

 private:
  struct Thread {
    explicit Thread(Sessions given);

    Sessions sessions;
    EventLoop loop;
  };

  Listener(const Options& options, const Certificates* certificates, ServerContext& context,
           const ListenAddress& address, std::vector<ListeningSocket> sockets);

  void Accept(const std::stop_token& stop, int listening);

  const std::vector<ListeningSocket> sockets_;
  const std::vector<std::string> addresses_;
  const Certificates* certificates_;
  const Origins origins_;
  std::shared_ptr<std::promise<void>> lease_ = std::make_shared<std::promise<void>>();
  EventLoop workers_, inflater_{1};
  std::list<Thread> threads_;
  std::vector<std::jthread> accepting_;  // One for each socket, until the drain.
};

}  // namespace rondo::http
