#include "server/rpc/peer_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <fstream>

#include "files/descriptor.h"

namespace grpc_event_engine::experimental {

// How gRPC's endpoints give their descriptors. This is the beginning of its own class, whose header
// it does not install.
class EndpointSupportsFdExtension {
 public:
  virtual ~EndpointSupportsFdExtension() = default;
  virtual int GetWrappedFd() = 0;
};

}  // namespace grpc_event_engine::experimental

namespace rondo {
namespace {

using grpc_event_engine::experimental::EndpointSupportsFdExtension;
using grpc_event_engine::experimental::EventEngine;

std::optional<uid_t> UnixUser(int connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid;
}

// Returns the family, which for an address of IPv4 is that, even on a socket of IPv6.
uint8_t Split(const sockaddr_storage& address, void* host, uint16_t& port) {
  const auto& four = *reinterpret_cast<const sockaddr_in*>(&address);
  const auto& six = *reinterpret_cast<const sockaddr_in6*>(&address);
  port = four.sin_port;
  if (four.sin_family == AF_INET) {
    std::memcpy(host, &four.sin_addr, sizeof(four.sin_addr));
    return AF_INET;
  }
  const size_t skipped = IN6_IS_ADDR_V4MAPPED(&six.sin6_addr) ? 12 : 0;
  std::memcpy(host, six.sin6_addr.s6_addr + skipped, sizeof(six.sin6_addr) - skipped);
  return skipped > 0 ? AF_INET : AF_INET6;
}

bool IsEstablished(int connection) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  return getsockopt(connection, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
         info.tcpi_state == TCP_ESTABLISHED;
}

// The owner of the socket at the other end, as `ss -e` shows it.
std::optional<uid_t> TcpUser(const sockaddr_storage& local, const sockaddr_storage& peer,
                             int connection) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{};
  question.header.nlmsg_len = sizeof(question);
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  inet_diag_sockid& id = question.body.id;
  question.body.sdiag_protocol = IPPROTO_TCP;
  question.body.sdiag_family = Split(peer, id.idiag_src, id.idiag_sport);
  Split(local, id.idiag_dst, id.idiag_dport);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  sockaddr_nl sender{};
  socklen_t size = sizeof(sender);
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  const bool answered = send(kernel.get(), &question, sizeof(question), 0) > 0 &&
                        recvfrom(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT,
                                 reinterpret_cast<sockaddr*>(&sender), &size) == sizeof(answer) &&
                        sender.nl_pid == 0 && answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // Where no connection matches, the kernel answers with a listener of that port. And only while
  // our own end stands can no other connection have taken those addresses.
  const bool found = answered && answer.body.idiag_state == TCP_ESTABLISHED &&
                     answer.body.idiag_inode != 0 && IsEstablished(connection);
  return found ? std::optional<uid_t>(answer.body.idiag_uid) : std::nullopt;
}

// The system gives this for every user that the server's user namespace lacks.
uid_t OverflowUser() {
  uid_t user = 0;
  return std::ifstream("/proc/sys/kernel/overflowuid") >> user ? user : 65534;
}

}  // namespace

std::optional<uid_t> PeerUser(int connection) {
  static const uid_t overflow = OverflowUser();
  sockaddr_storage local{}, peer{};
  socklen_t local_size = sizeof(local), peer_size = sizeof(peer);
  if (getsockname(connection, reinterpret_cast<sockaddr*>(&local), &local_size) != 0 ||
      getpeername(connection, reinterpret_cast<sockaddr*>(&peer), &peer_size) != 0) {
    return std::nullopt;
  }
  const std::optional<uid_t> user =
      local.ss_family == AF_UNIX ? UnixUser(connection) : TcpUser(local, peer, connection);
  return user == overflow ? std::nullopt : user;
}

std::optional<uid_t> PeerUser(EventEngine::Endpoint& connection) {
  auto* const extension = static_cast<EndpointSupportsFdExtension*>(
      connection.QueryExtension("io.grpc.event_engine.extension.endpoint_supports_fd"));
  return extension == nullptr ? std::nullopt : PeerUser(extension->GetWrappedFd());
}

}  // namespace rondo
