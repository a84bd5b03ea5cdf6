#include "server/rpc/listen_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

using Found = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null where there is no such host.
Found LookUp(std::string_view host, int port) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(std::string(host).c_str(), std::to_string(port).c_str(), &hints, &first) != 0)
    first = nullptr;
  return {first, freeaddrinfo};
}

std::string HostOf(const addrinfo& address) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address.ai_addr, address.ai_addrlen, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  constexpr std::string_view kMappedIpv4 = "::ffff:";
  std::string host = text.data();
  if (host.starts_with(kMappedIpv4) && host.contains('.')) return host.substr(kMappedIpv4.size());
  return address.ai_family == AF_INET6 ? "[" + host + "]" : host;
}

// It does not listen yet. Other sockets may have the same port meanwhile, but none by chance.
std::optional<ListeningSocket> Bind(std::string_view host, int port) {
  const Found address = LookUp(host, port);
  if (!address) return std::nullopt;
  Descriptor own(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1, no = 0;
  setsockopt(own.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  if (address->ai_family == AF_INET6)
    setsockopt(own.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
  sockaddr_in6 bound{};  // IPv4's has its port in the same place.
  socklen_t size = sizeof(bound);
  if (bind(own.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      getsockname(own.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return std::nullopt;
  }
  return ListeningSocket{std::move(own), ntohs(bound.sin6_port),
                         host.starts_with("127.") || host == "[::1]"};
}

std::vector<std::string> HostsOf(std::string_view name) {
  if (name == "localhost") return {"127.0.0.1", "[::1]"};
  std::vector<std::string> hosts;
  const Found found = LookUp(name, 0);
  for (const addrinfo* at = found.get(); at != nullptr; at = at->ai_next) {
    if (std::string host = HostOf(*at); !std::ranges::contains(hosts, host))
      hosts.push_back(std::move(host));
  }
  return hosts;
}

}  // namespace

Result<ListenAddress> ListenAddress::Resolve(std::string_view host_and_port,
                                             std::string_view flag) {
  const size_t colon = host_and_port.rfind(':');
  ListenAddress address;
  address.hosts = HostsOf(host_and_port.substr(0, colon));
  const std::string_view port = host_and_port.substr(colon + 1);
  std::from_chars(port.begin(), port.end(), address.port);
  std::vector<std::string>& hosts = address.hosts;
  if (hosts.size() == 1 && (hosts[0] == "0.0.0.0" || hosts[0] == "[::]")) {
    address.dual_stack = Bind("[::]", 0).has_value();
    if (!address.dual_stack) hosts = {"0.0.0.0"};
  }
  std::erase_if(hosts, [](const std::string& host) { return !Bind(host, 0); });
  if (hosts.empty()) return CannotListen(host_and_port, flag);
  if (address.port != 0 || hosts.size() == 1) return address;
  std::optional<ListeningSocket> free = Bind("[::]", 0).or_else([] { return Bind("0.0.0.0", 0); });
  if (!free) return CannotListen(host_and_port, flag);
  address.port = free->port;
  address.reservation = std::move(free->descriptor);
  return address;
}

std::vector<std::string> ListenAddress::WithPort(int taken) const {
  std::vector<std::string> addresses = hosts;
  for (std::string& address : addresses) address += Format(":{}", taken);
  return addresses;
}

std::string ListenAddress::ForCivetWeb() const {
  return dual_stack ? Format("+{}", port) : Join(WithPort(port), ",");
}

Result<std::vector<ListeningSocket>> ListeningSocket::Open(const ListenAddress& address) {
  std::vector<ListeningSocket> sockets;
  sockets.reserve(address.hosts.size());
  for (const std::string& host : address.hosts) {
    std::optional<ListeningSocket> bound = Bind(address.dual_stack ? "[::]" : host, address.port);
    if (!bound || listen(bound->descriptor.get(), SOMAXCONN) != 0)
      return CannotListen(Format("{}:{}", host, address.port), "--http-listen");
    sockets.push_back(*std::move(bound));
  }
  return sockets;
}

std::unexpected<Error> CannotListen(std::string_view address, std::string_view flag) {
  return Fail(Code::kUnavailable,
              "cannot listen on {}: the port is taken, or that is no address of this host ({})",
              Quoted(address), flag);
}

}  // namespace rondo
