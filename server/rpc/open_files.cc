#include "server/rpc/open_files.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <utility>

namespace rondo {
namespace {

int FileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int>::max()));
}

int ReservedFiles(int limit) { return std::min(limit / 2, std::max(limit / 8, 128)); }

int64_t MostConnections() {
  const int limit = FileLimit();
  return limit - ReservedFiles(limit);
}

struct Connections {
  std::mutex mutex;
  std::condition_variable_any changed;
  int64_t count = 0;
  bool warned = false;
};

// gRPC may close one while the process exits.
Connections& AllConnections() {
  static auto* const all = new Connections();
  return *all;
}

}  // namespace

void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool OpenConnections::AddOnceThereIsRoom(const std::stop_token& stop) {
  Connections& open = AllConnections();
  std::unique_lock lock(open.mutex);
  const auto has_room = [&] { return open.count < MostConnections(); };
  if (!has_room() && !std::exchange(open.warned, true)) {
    spdlog::warn(
        "new clients wait while {} connections are open; raise the hard limit of open files "
        "(ulimit -Hn)",
        open.count);
  }
  if (!open.changed.wait(lock, stop, has_room)) return false;
  ++open.count;
  return true;
}

void OpenConnections::Remove() {
  Connections& open = AllConnections();
  const std::scoped_lock lock(open.mutex);
  --open.count;
  open.changed.notify_all();
}

void OpenConnections::AwaitNone(std::chrono::system_clock::time_point deadline) {
  Connections& open = AllConnections();
  std::unique_lock lock(open.mutex);
  open.changed.wait_until(lock, deadline, [&] { return open.count == 0; });
}

int MostProbeConnections() { return ReservedFiles(FileLimit()) / 4; }

int64_t MostRegions() { return ReservedFiles(FileLimit()) / 4; }

int64_t MostLinks() { return ReservedFiles(FileLimit()) / 16; }

}  // namespace rondo
