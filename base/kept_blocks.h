// Large blocks of host memory that were freed, and wait to be used again.
#pragma once

#include <cstdint>

namespace rondo {

// malloc returns a large block to the system, which has to map and clear each page of the next one.
// That takes several times as long as the copy that fills it. Any thread may call these.
class KeptBlocks {
 public:
  static constexpr int64_t kLeastBytes = 1 << 20;

  // A block from malloc with that many bytes or a few more, or else null. Then it frees as many,
  // so that the kept blocks do not add to the one that the caller goes on to allocate.
  static void* Take(int64_t bytes) noexcept;
  // Takes a block from malloc. Frees the oldest ones, as far as all would be more than `most`.
  static void Keep(void* block, int64_t most) noexcept;

  // Frees those that have not been used since the last call.
  static void FreeUnused() noexcept;
  // Returns whether there were any.
  static bool FreeAll() noexcept;
};

}  // namespace rondo
