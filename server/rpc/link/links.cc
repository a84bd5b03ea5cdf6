#include "server/rpc/link/links.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "proto/link/packets.h"
#include "proto/link/protocol.h"
#include "server/rpc/link/stream_link.h"

namespace rondo {
namespace {

// Of connections that have shown no ticket yet. Others wait in the socket's backlog.
constexpr int64_t kMostStrangers = 16;
constexpr std::chrono::seconds kTicketPatience(1);
constexpr std::chrono::milliseconds kPauseAfterFailure(50);

bool Refuse(const Descriptor& socket, const Error& error) {
  spdlog::debug("a block of shared memory is refused: {}", error.message);
  return link::Send(socket, link::kRefused + error.message);
}

// Until the link ends, or has carried streams. `handles` has the blocks that it holds.
void AnswerPackets(ServerContext& server, const std::string& caller, const Descriptor& socket,
                   std::set<std::string>& handles) {
  while (const std::optional<link::Packet> packet = link::Receive(socket)) {
    const char letter = packet->bytes[0];
    const std::string rest = packet->bytes.substr(1);
    if (letter == link::kDropBlock) {
      if (handles.erase(rest) > 0) server.blocks->Drop(rest);
    } else if (letter == link::kAddBlock && rest.empty()) {
      const Result<std::string> handle = server.blocks->Add(caller, packet->file);
      if (handle) handles.insert(*handle);
      if (!(handle ? link::Send(socket, link::kAccepted + *handle)
                   : Refuse(socket, handle.error())))
        return;
    } else if (letter == link::kAddRings && rest.empty()) {
      const Status served = server.blocks->Map(caller, packet->file).and_then([&](auto&& rings) {
        return ServeStreams(server, caller, socket, rings.bytes);
      });
      if (served || !Refuse(socket, served.error())) return;
    } else {
      return;
    }
  }
}

}  // namespace

Links::Links(const Options& options, ServerContext& server)
    : options_(options),
      server_(server),
      name_(std::string(link::kSocketPrefix) + Unguessable()),
      listening_(link::Listen(name_)) {}

Result<std::unique_ptr<Links>> Links::Start(const Options& options, ServerContext& server) {
  std::unique_ptr<Links> links(new Links(options, server));
  if (!links->listening_) {
    return Fail(Code::kUnavailable,
                "cannot listen on an abstract Unix socket; leave out --allow-shared-memory");
  }
  links->accepting_ = std::jthread(&Links::Accept, links.get());
  return links;
}

Links::~Links() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  shutdown(listening_.get(), SHUT_RDWR);
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  changed_.notify_all();
  changed_.wait(lock, [&] { return threads_ == 0; });
}

void Links::Invite(const std::string& caller, v1::ShareMemoryResponse& invitation) {
  invitation.set_socket(name_);
  invitation.set_proof(Unguessable());
  invitation.set_ticket(tickets_.Issue({caller, invitation.proof()}, Clock::now()));
}

void Links::Accept() {
  const int64_t most_strangers = std::clamp<int64_t>(options_.max_links, 1, kMostStrangers);
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return stopping_ || threads_ - links_ < most_strangers; });
    if (stopping_) return;
    lock.unlock();
    Descriptor socket(accept4(listening_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    lock.lock();
    const int number = socket.get();
    try {
      if (socket && !stopping_) {
        std::thread(&Links::Serve, this, std::move(socket)).detach();
        sockets_.insert(number);
        ++threads_;
        continue;
      }
    } catch (const std::system_error& error) {
      spdlog::debug("a link has no thread: {}", error.what());
    }
    changed_.wait_for(lock, kPauseAfterFailure, [&] { return stopping_; });
  }
}

std::optional<Tickets::Ticket> Links::Admit(const Descriptor& socket) {
  link::SetPatience(socket, kTicketPatience);
  const std::optional<link::Packet> first = link::Receive(socket);
  link::SetPatience(socket, {});
  if (!first) return std::nullopt;
  std::optional<Tickets::Ticket> ticket = tickets_.Redeem(first->bytes, Clock::now());
  if (!ticket) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto own = by_caller_.find(ticket->caller);
  if (links_ >= options_.max_links ||
      (own != by_caller_.end() && own->second == options_.max_per_caller)) {
    spdlog::debug("a link of {} is past --max-regions or --max-caller-regions",
                  Quoted(ticket->caller));
    return std::nullopt;
  }
  ++by_caller_[ticket->caller];
  ++links_;
  changed_.notify_all();
  return ticket;
}

void Links::Serve(Descriptor socket) {
  const std::optional<Tickets::Ticket> ticket = Admit(socket);
  if (ticket && link::Send(socket, ticket->proof)) {
    std::set<std::string> handles;
    AnswerPackets(server_, ticket->caller, socket, handles);
    for (const std::string& handle : handles) server_.blocks->Drop(handle);
  }
  std::unique_lock lock(mutex_);
  sockets_.erase(socket.get());
  lock.unlock();
  socket = Descriptor();
  lock.lock();
  if (ticket) {
    --links_;
    if (--by_caller_[ticket->caller] == 0) by_caller_.erase(ticket->caller);
  }
  --threads_;
  changed_.notify_all();
}

}  // namespace rondo
