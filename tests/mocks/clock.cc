// Preloaded, it skips each sleep of a minute or more. Those past RONDO_MOCK_HOURS last until the
// standard input ends.
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <ctime>

// NOLINTNEXTLINE(readability-identifier-naming): it stands in for the C library's.
extern "C" int nanosleep(const timespec* length, timespec* left) {
  if (length->tv_sec < 60) {
    errno = clock_nanosleep(CLOCK_MONOTONIC, 0, length, left);
    return errno == 0 ? 0 : -1;
  }
  const char* hours = std::getenv("RONDO_MOCK_HOURS");
  if (hours == nullptr || length->tv_sec < 3600 * std::strtol(hours, nullptr, 10)) return 0;
  char byte = 0;
  return read(STDIN_FILENO, &byte, 1) < 0 ? -1 : 0;
}
