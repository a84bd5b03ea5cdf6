// Preloaded, it hangs the thread that takes a large block for a CPU device.
#include <linux/mman.h>
#include <unistd.h>

#include <cstddef>

// NOLINTNEXTLINE(readability-identifier-naming): it stands in for the C library's.
extern "C" int madvise(void* /*block*/, size_t /*bytes*/, int advice) {
  if (advice != MADV_HUGEPAGE) return 0;
  while (true) pause();
}
