// Preloaded, it shows a program the files in RONDO_MOCK_CGROUP as those that describe its cgroup.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): it stands in for the C
// library's.
extern "C" FILE* fopen(const char* path, const char* mode) {
  char own[4096];  // NOLINT(modernize-avoid-c-arrays)
  if (std::strcmp(path, "/proc/self/cgroup") == 0 ||
      std::strcmp(path, "/proc/self/mountinfo") == 0) {
    std::snprintf(own, sizeof(own), "%s%s", std::getenv("RONDO_MOCK_CGROUP"),
                  std::strrchr(path, '/'));
    path = own;
  }
  return reinterpret_cast<decltype(&fopen)>(dlsym(RTLD_NEXT, "fopen"))(path, mode);
}
