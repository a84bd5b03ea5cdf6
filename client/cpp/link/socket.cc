#include "client/cpp/link/socket.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>

#include "proto/link/protocol.h"

namespace rondo {
namespace {

constexpr std::chrono::seconds kPatience(2);

// A file past that limit would end the process.
bool IsWithinFileLimit(size_t size) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && size <= limit.rlim_cur;
}

std::optional<link::Packet> ReceiveBy(const Descriptor& socket, Deadline deadline) {
  using std::chrono::milliseconds;
  if (deadline) {
    const auto left = std::chrono::ceil<milliseconds>(*deadline - std::chrono::system_clock::now());
    pollfd watched{.fd = socket.get(), .events = POLLIN};
    if (poll(&watched, 1,
             static_cast<int>(std::clamp<milliseconds>(left, {}, kPatience).count())) == 0)
      return std::nullopt;
  }
  return link::Receive(socket);
}

}  // namespace

Descriptor AcceptInvitation(const v1::ShareMemoryResponse& invitation, Deadline deadline) {
  // Or a remote server could have its bytes sent to any program on this host.
  if (!invitation.socket().starts_with(link::kSocketPrefix)) return Descriptor();
  Descriptor socket = link::Connect(invitation.socket(), kPatience);
  if (!socket || !link::Send(socket, invitation.ticket())) return Descriptor();
  const std::optional<link::Packet> proof = ReceiveBy(socket, deadline);
  if (!proof || proof->bytes != invitation.proof()) return Descriptor();
  return socket;
}

std::optional<SharedBlock> SharedBlock::Share(const Descriptor& socket, char letter, size_t size,
                                              link::Packet& answer, Deadline deadline) {
  const Descriptor file(memfd_create("rondo", MFD_ALLOW_SEALING | MFD_CLOEXEC));
  if (!file || !IsWithinFileLimit(size) || ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    return std::nullopt;
  void* const start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (start == MAP_FAILED) return std::nullopt;
  SharedBlock block({static_cast<char*>(start), size});
  madvise(start, size, MADV_DONTFORK);
  std::optional<link::Packet> packet;
  if (link::Send(socket, {&letter, 1}, file)) packet = ReceiveBy(socket, deadline);
  if (!packet) shutdown(socket.get(), SHUT_RDWR);  // A late answer would be taken for the next.
  if (!packet || packet->bytes[0] != link::kAccepted) return std::nullopt;
  answer = {packet->bytes.substr(1), std::move(packet->file)};
  return block;
}

SharedBlock::~SharedBlock() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace rondo
