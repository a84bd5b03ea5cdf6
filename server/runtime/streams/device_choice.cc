#include "server/runtime/streams/device_choice.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace rondo {
namespace {

// More than a message usually has, so that whole streams can differ by one.
constexpr int64_t kLead = 512;
// A lead is small against what a device takes, but may grow with what the other has.
constexpr int64_t kShareOfSlots = 8, kShareOfLeast = 16;

bool HasClearlyMore(const Device& device, const Device& least) {
  const int64_t fewest = least.sequences();
  return device.sequences() - fewest >=
         std::max(std::min(kLead, device.max_sequences() / kShareOfSlots), fewest / kShareOfLeast);
}

}  // namespace

Result<Slot> TakeSlot(const Version& version, const Device* latest, Quota* quota) {
  RONDO_TRY(CheckHasSequences(*version.model));
  std::shared_ptr<LoadedModel> least = version.Least(&Device::sequences);
  const auto own =
      std::ranges::find(version.loaded, latest, [](auto& at) { return &at->device(); });
  if (own != version.loaded.end() && own->get() != least.get() &&
      !HasClearlyMore(*latest, least->device())) {
    if (Result<Slot> slot = Slot::Take({least, own->get()}, quota)) return slot;
  }
  return Slot::Take(std::move(least), quota);
}

}  // namespace rondo
