#include "server/rpc/link/tickets.h"

#include <utility>

#include "server/shared_memory/blocks.h"

namespace rondo {
namespace {

constexpr std::chrono::seconds kLife(10);
constexpr size_t kMostOfCaller = 8192;

}  // namespace

void Tickets::Expire(Time now) {
  for (auto at = by_caller_.begin(); at != by_caller_.end();) {
    std::deque<Issued>& own = at->second;
    for (; !own.empty() && (own.front().end <= now || own.size() > kMostOfCaller); own.pop_front())
      tickets_.erase(own.front().name);
    at = own.empty() ? by_caller_.erase(at) : std::next(at);
  }
}

std::string Tickets::Issue(Ticket ticket, Time now) {
  std::string name = Unguessable();
  const std::scoped_lock lock(mutex_);
  by_caller_[ticket.caller].push_back({name, now + kLife});
  tickets_.emplace(name, std::move(ticket));
  Expire(now);
  return name;
}

std::optional<Tickets::Ticket> Tickets::Redeem(const std::string& name, Time now) {
  const std::scoped_lock lock(mutex_);
  Expire(now);
  auto found = tickets_.extract(name);
  if (!found) return std::nullopt;
  return std::move(found.mapped());
}

}  // namespace rondo
