// What lets a caller that gRPC has admitted make a link.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace rondo {

// Each is good once, for a few seconds. Any thread may call it.
class Tickets {
 public:
  using Time = std::chrono::steady_clock::time_point;

  struct Ticket {
    std::string caller, proof;
  };

  // Returns the ticket's name. A caller with very many loses its oldest.
  std::string Issue(Ticket ticket, Time now);
  std::optional<Ticket> Redeem(const std::string& name, Time now);

 private:
  struct Issued {
    std::string name;
    Time end;
  };

  void Expire(Time now);

  std::mutex mutex_;  // Guards the two below.
  std::map<std::string, Ticket> tickets_;
  std::map<std::string, std::deque<Issued>> by_caller_;  // The oldest first.
};

}  // namespace rondo
