#include "server/rpc/http/session.h"

#include <algorithm>

namespace rondo::http {
namespace {

// A server that stops waits no longer for a client that has all its bytes, and sends none.
constexpr std::chrono::milliseconds kQuiet(500);

}  // namespace

void Session::Linger() {
  lingering_ = Lingering::kNow;
  lingers_since_ = Clock::now();
  channel_->Linger([this](const Status& /*ended*/) {  // Tick keeps it until then.
    channel_->Close();
    lingering_ = Lingering::kOver;
  });
}

bool Session::Tick(Clock::time_point now) {
  if (lingering_ == Lingering::kNotYet) return Watch(now);
  const bool settled = sessions_.draining && !channel_->socket().HasUnsentBytes() &&
                       now > std::max(channel_->last_read(), channel_->last_write()) + kQuiet;
  if (settled || now > lingers_since_ + sessions_.patience) channel_->Close();
  return lingering_ != Lingering::kOver;
}

}  // namespace rondo::http
