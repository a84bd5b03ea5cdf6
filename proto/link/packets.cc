#include "proto/link/packets.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "proto/link/protocol.h"

namespace rondo::link {
namespace {

// Calls bind or connect.
bool AtName(auto call, const Descriptor& socket, std::string_view name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1) < name.size()) return false;
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + name.size()) == 0;
}

Descriptor NewSocket() { return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

// Some bytes, and room for just one file. The system closes any others.
struct Message {
  Message(char* bytes, size_t size) : part{bytes, size} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Descriptor Listen(std::string_view name) {
  Descriptor socket = NewSocket();
  if (!AtName(bind, socket, name) || listen(socket.get(), SOMAXCONN) != 0) return Descriptor();
  return socket;
}

Descriptor Connect(std::string_view name, std::chrono::seconds patience) {
  Descriptor socket = NewSocket();
  SetPatience(socket, patience);
  if (!AtName(connect, socket, name)) return Descriptor();
  return socket;
}

void SetPatience(const Descriptor& socket, std::chrono::seconds patience) {
  const timeval time{.tv_sec = patience.count()};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket.get(), SOL_SOCKET, option, &time, sizeof(time));
}

bool Send(const Descriptor& socket, std::string_view bytes, const Descriptor& file) {
  Message message(const_cast<char*>(bytes.data()), bytes.size());
  const int number = file.get();
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(number));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  if (!file) message.header.msg_controllen = 0;
  return TEMP_FAILURE_RETRY(sendmsg(socket.get(), &message.header, MSG_NOSIGNAL)) >= 0;
}

std::optional<Packet> Receive(const Descriptor& socket) {
  Packet packet{std::string(kMaxPacketBytes, '\0'), Descriptor()};
  Message message(packet.bytes.data(), packet.bytes.size());
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC));
  if (size < 0) return std::nullopt;
  const cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
    packet.file = Descriptor(number);
  }
  if (size == 0 || (message.header.msg_flags & MSG_TRUNC) != 0) return std::nullopt;
  packet.bytes.resize(size);
  return packet;
}

}  // namespace rondo::link
