// The memory that the server's writes have added to clients' shared objects.
#pragma once

#include <cstdint>
#include <mutex>

#include "base/host_memory.h"

namespace rondo {

// The system charges a shared page to the container that touches it first, and goes on doing so
// after its region has gone. So such pages count as the server's memory, of which they may take a
// quarter. Any thread may call it.
class AddedPages {
 public:
  Status Add(int64_t bytes);
  // Which pages are freed is not known, but no more remain than all shared objects hold together.
  void ForgetFreed();

 private:
  std::mutex mutex_;  // Guards the two below.
  int64_t bytes_ = 0;
  Reservation room_;
};

}  // namespace rondo
