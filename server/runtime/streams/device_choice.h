// Chooses the device for a stream's new sequence.
#pragma once

#include "server/runtime/runtime.h"

namespace rondo {

// A message is a job for each device that it has sequences on. So a sequence joins `latest`, which
// may be null, unless that is full or has clearly more than the device with the fewest.
Result<Slot> TakeSlot(const Version& version, const Device* latest, Quota* quota);

}  // namespace rondo
