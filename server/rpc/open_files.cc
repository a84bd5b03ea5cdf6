#include "server/rpc/open_files.h"

#include <sys/resource.h>

#include <algorithm>
#include <limits>

namespace rondo {
namespace {

int FileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int>::max()));
}

int ReservedFiles(int limit) { return std::min(limit / 2, std::max(limit / 8, 128)); }

}  // namespace

void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int64_t MostConnections() {
  const int limit = FileLimit();
  return limit - ReservedFiles(limit);
}

int MostProbeConnections() { return ReservedFiles(FileLimit()) / 4; }

int64_t MostRegions() { return ReservedFiles(FileLimit()) / 4; }

int64_t MostLinks() { return ReservedFiles(FileLimit()) / 16; }

}  // namespace rondo
