// Preloaded, it shows a program a kernel that has no IPv6.
#include <dlfcn.h>
#include <sys/socket.h>

#include <cerrno>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): it stands in for the C
// library's.
extern "C" int socket(int family, int type, int protocol) noexcept {
  if (family == AF_INET6) {
    errno = EAFNOSUPPORT;
    return -1;
  }
  return reinterpret_cast<decltype(&socket)>(dlsym(RTLD_NEXT, "socket"))(family, type, protocol);
}
