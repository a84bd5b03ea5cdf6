#include "client/cpp/link/links.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <utility>

#include "proto/link/spinners.h"

namespace rondo {
namespace {

constexpr std::chrono::seconds kPauseAfterFailure(30), kSweepPeriod(1);
constexpr int kMostLinks = 12;  // To one server, while they have room.

}  // namespace

bool Links::IsWorthAsking(const std::string& address) {
  const std::scoped_lock lock(failures_mutex_);
  return enabled_ && std::chrono::steady_clock::now() >= ask_again_[address];
}

void Links::NoteFailure(const std::string& address) {
  const std::scoped_lock lock(failures_mutex_);
  ask_again_[address] = std::chrono::steady_clock::now() + kPauseAfterFailure;
}

bool Links::AwaitHandshake(std::unique_lock<std::mutex>& lock, const std::string& socket,
                           Deadline deadline) {
  const auto ended = [&] { return !in_handshake_.contains(socket); };
  if (deadline) return handshake_ended_.wait_until(lock, *deadline, ended);
  handshake_ended_.wait(lock, ended);
  return true;
}

auto Links::Handshake(std::unique_lock<std::mutex>& lock, const std::string& socket,
                      const auto& open) {
  in_handshake_.insert(socket);
  lock.unlock();
  const absl::Cleanup end = [&] {
    lock.lock();
    in_handshake_.erase(socket);
    handshake_ended_.notify_all();
  };
  return open();
}

std::shared_ptr<StreamLink> Links::ForStream(const v1::ShareMemoryResponse& invitation) {
  std::unique_lock lock(mutex_);
  AwaitHandshake(lock, invitation.socket());
  std::erase_if(for_streams_, [](const auto& entry) { return entry.second.expired(); });
  std::multimap<int64_t, std::shared_ptr<StreamLink>> by_streams;
  for (auto [at, end] = for_streams_.equal_range(invitation.socket()); at != end; ++at) {
    if (const auto known = at->second.lock()) by_streams.emplace(known->streams(), known);
  }
  const auto least_busy = [&]() -> std::shared_ptr<StreamLink> {
    for (const auto& [streams, known] : by_streams) {
      if (known->Promise()) return known;
    }
    return nullptr;
  };
  if (by_streams.contains(0) ||
      std::ssize(by_streams) >= std::min(link::Processors(), kMostLinks)) {
    if (std::shared_ptr<StreamLink> known = least_busy()) return known;
  }
  std::shared_ptr<StreamLink> opened =
      Handshake(lock, invitation.socket(), [&] { return StreamLink::Open(invitation); });
  if (!opened || !opened->Promise()) return least_busy();
  for_streams_.emplace(invitation.socket(), opened);
  return opened;
}

std::shared_ptr<BlockLink> Links::ForBlocks(const std::shared_ptr<const Connection>& connection,
                                            Deadline deadline) {
  if (!IsWorthAsking(connection->address)) return nullptr;
  std::unique_lock lock(mutex_);
  for (const auto& [name, known] : for_blocks_) {
    if (known.connection.lock() == connection && known.link->IsOpen()) return known.link;
  }
  lock.unlock();
  const Result<v1::ShareMemoryResponse> invitation =
      CallOn(*connection, &v1::RondoService::Stub::ShareMemory, v1::ShareMemoryRequest(), deadline);
  if (!invitation) {
    const Error& error = invitation.error();
    if (!IsAbsent(error) && error.code != Code::kDeadlineExceeded) NoteFailure(connection->address);
    return nullptr;
  }
  lock.lock();
  if (!AwaitHandshake(lock, invitation->socket(), deadline)) return nullptr;
  auto found = for_blocks_.find(invitation->socket());
  if (found == for_blocks_.end() || !found->second.link->IsOpen()) {
    Descriptor socket = Handshake(lock, invitation->socket(),
                                  [&] { return AcceptInvitation(*invitation, deadline); });
    if (!socket) {
      NoteFailure(connection->address);
      return nullptr;
    }
    if (for_blocks_.empty()) sweeping_ = std::jthread(std::bind_front(&Links::Sweep, this));
    const Reached opened{std::make_shared<BlockLink>(std::move(socket))};
    found = for_blocks_.insert_or_assign(invitation->socket(), opened).first;
  }
  found->second.connection = connection;
  return found->second.link;
}

void Links::Sweep(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  for (std::unique_lock lock(mutex_); !for_blocks_.empty();) {
    if (stopped.wait_for(lock, stop, kSweepPeriod, [&] { return stop.stop_requested(); })) return;
    std::erase_if(for_blocks_, [](const auto& entry) { return entry.second.link->Sweep(); });
  }
}

}  // namespace rondo
