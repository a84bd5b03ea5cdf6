#include "server/rpc/socket_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <system_error>
#include <thread>

#include "base/text.h"

namespace rondo {
namespace {

std::unexpected<Error> Refuse(const std::string& path, std::string_view cause) {
  return Fail(Code::kUnavailable, "cannot listen on the socket {}: {} (--listen)", JsonString(path),
              cause);
}

std::unexpected<Error> RefuseByErrno(const std::string& path) {
  return Refuse(path, std::generic_category().message(errno));
}

// Any program can lock a folder, so this goes on without the lock after two seconds.
Descriptor LockFolder(const std::filesystem::path& folder) {
  Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (int tries = 0; tries < 200; ++tries) {
    if (flock(opened.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return opened;
}

Status RemoveIfStale(const std::string& path) {
  struct stat found{};
  if (lstat(path.c_str(), &found) != 0) return errno == ENOENT ? Status() : RefuseByErrno(path);
  if (!S_ISSOCK(found.st_mode))
    return Refuse(path, "another kind of file is there; remove it, or choose another path");
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 ||
      errno == EAGAIN || errno == EPROTOTYPE) {
    return Refuse(path, "another program listens there; stop it, or choose another path");
  }
  if (errno != ECONNREFUSED || unlink(path.c_str()) != 0) return RefuseByErrno(path);
  return {};
}

}  // namespace

std::optional<std::string> SocketPath(std::string_view address) {
  if (!address.starts_with("unix:")) return std::nullopt;
  return std::string(address.substr(address.starts_with("unix:///") ? 7 : 5));
}

Result<Descriptor> ClaimSocketPath(const std::string& path) {
  constexpr size_t kMaxBytes = sizeof(sockaddr_un::sun_path) - 1;
  if (path.size() > kMaxBytes)
    return Refuse(path, Format("a socket's path may have {} bytes at most", kMaxBytes));
  // gRPC reads an address as a URI.
  if (path.empty() || path.starts_with("//") || path.find_first_of("%?#") != std::string::npos)
    return Refuse(path, "it needs a path without %, ? or #, as in unix:/run/rondo.sock");
  const auto folder = ("." / std::filesystem::path(path)).parent_path();
  Descriptor lock = LockFolder(folder);
  RONDO_TRY(RemoveIfStale(path));
  if (access(folder.c_str(), W_OK | X_OK) != 0)
    return Refuse(path, "its folder needs to exist, and the server needs to write there");
  return lock;
}

}  // namespace rondo
