// What HOST:PORT means to each of the server's listeners.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "files/descriptor.h"

namespace rondo {

// 0.0.0.0 and [::] are both every address, of IPv4 and of IPv6. localhost is 127.0.0.1 and [::1],
// whatever /etc/hosts says. Any name stands for those of its addresses that this host has.
struct ListenAddress {
  // `flag` is for the error.
  static Result<ListenAddress> Resolve(std::string_view host_and_port, std::string_view flag);

  // HOST:PORT for each of the hosts.
  std::vector<std::string> WithPort(int taken) const;
  // The same as CivetWeb, which serves the metrics, wants them.
  std::string ForCivetWeb() const;

  std::vector<std::string> hosts;  // Numeric, and IPv6's in brackets.
  int port = 0;                    // Zero for a free one.
  bool dual_stack = false;  // Whether its one host needs a socket of IPv6 that takes IPv4 too.
  Descriptor reservation;   // Of a free port that several hosts share, until they listen.
};

// Accepting on it blocks.
struct ListeningSocket {
  // One for each host.
  static Result<std::vector<ListeningSocket>> Open(const ListenAddress& address);

  Descriptor descriptor;
  int port = 0;
  bool loopback = false;
};

std::unexpected<Error> CannotListen(std::string_view address, std::string_view flag);

}  // namespace rondo
