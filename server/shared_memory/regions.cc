#include "server/shared_memory/regions.h"

#include <utility>
#include <vector>

#include "base/text.h"

namespace rondo {
namespace {

constexpr size_t kMaxNameBytes = 256;

std::unexpected<Error> NoRegion(std::string_view name) {
  return Fail(Code::kNotFound,
              "the shared-memory region {} is not registered for this caller; register it",
              Quoted(name));
}

}  // namespace

Result<std::shared_ptr<const SharedObject>> RegionSlice::Hold() const {
  if (auto held = object_.lock()) return held;
  return NoRegion(region_);
}

Result<std::string> RegionSlice::Read() const {
  RONDO_ASSIGN(const auto object, Hold());
  return object->Read(offset_, bytes_);
}

Status RegionSlice::Write(std::string_view bytes) const {
  if (std::ssize(bytes) > bytes_) {
    return Invalid("it has {} bytes, and was given only {} of the region {}", bytes.size(), bytes_,
                   Quoted(region_));
  }
  RONDO_ASSIGN(const auto object, Hold());
  RONDO_TRY(pages_->Add(object->MissingBytes(offset_, std::ssize(bytes))));
  return object->Write(offset_, bytes);
}

Status Regions::Register(const LocalClient& client, const std::string& name, Extent extent) {
  if (name.empty() || name.size() > kMaxNameBytes)
    return Invalid("a region needs a name of 1 to {} bytes", kMaxNameBytes);
  RONDO_ASSIGN(SharedObject object, SharedObject::Open(extent.key, client.owner.user));
  RONDO_TRY(object.CheckHas(extent.offset, extent.bytes));
  std::shared_ptr<const SharedObject> replaced;  // To close one can take long, so not in the lock.
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, region] : regions_) {
    if (key.first != client.owner && region.object->IsSame(object)) {
      return Fail(Code::kPermissionDenied, "another caller has registered the key {}; use another",
                  Quoted(extent.key));
    }
  }
  const Key key(client.owner, name);
  if (const auto found = regions_.find(key); found == regions_.end()) {
    if (options_.max_per_owner > 0)
      RONDO_TRY(MakeRoom(&client.owner, options_.max_per_owner, "--max-caller-regions"));
    RONDO_TRY(MakeRoom(nullptr, options_.max_regions, "--max-regions"));
  } else if (!found->second.abandoned() && found->second.extent != extent) {
    return Fail(Code::kAlreadyExists,
                "the region {} is in use with another key, offset or size; unregister it first",
                Quoted(name));
  }
  Region& region = regions_[key];
  replaced = std::move(region.object);
  // Calls that are under way keep a region that is only registered again.
  const bool same = replaced && region.extent == extent && replaced->IsSame(object);
  region = {std::move(extent), same ? replaced : std::make_shared<SharedObject>(std::move(object)),
            client.connection, ++uses_};
  return {};
}

Status Regions::MakeRoom(const RegionOwner* owner, int64_t limit, std::string_view flag) {
  int64_t count = 0;
  auto oldest = regions_.end();
  for (auto at = regions_.begin(); at != regions_.end(); ++at) {
    if (owner != nullptr && at->first.first != *owner) continue;
    ++count;
    const bool older = oldest == regions_.end() || at->second.last_use < oldest->second.last_use;
    if (older && at->second.abandoned()) oldest = at;
  }
  if (count < limit) return {};
  if (oldest == regions_.end()) {
    return Fail(Code::kResourceExhausted,
                "{} regions are in use, which is the limit ({}); unregister one first", count,
                flag);
  }
  regions_.erase(oldest);
  return {};
}

void Regions::Unregister(const RegionOwner& owner, const std::string& name) {
  std::vector<std::shared_ptr<const SharedObject>> closing;
  const std::scoped_lock lock(mutex_);
  std::erase_if(regions_, [&](const auto& at) {
    const bool goes = at.first.first == owner && (name.empty() || at.first.second == name);
    if (goes) closing.push_back(at.second.object);
    return goes;
  });
}

Result<std::map<std::string, Regions::Extent>> Regions::List(const RegionOwner& owner,
                                                             const std::string& name) {
  std::map<std::string, Extent> listed;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, region] : regions_) {
    if (key.first == owner && (name.empty() || key.second == name))
      listed.emplace(key.second, region.extent);
  }
  if (listed.empty() && !name.empty()) return NoRegion(name);
  return listed;
}

Result<RegionSlice> Regions::Slice(const LocalClient& client, const std::string& name,
                                   uint64_t offset, uint64_t bytes) {
  const Key key(client.owner, name);
  RegionSlice slice;
  slice.region_ = name;
  slice.pages_ = &pages_;
  const std::scoped_lock lock(mutex_);
  const auto found = regions_.find(key);
  if (found == regions_.end()) return NoRegion(name);
  Region& region = found->second;
  if (offset > region.extent.bytes || bytes > region.extent.bytes - offset) {
    return Invalid("the region {} has {} bytes, which is too few for {} at the offset {}",
                   Quoted(name), region.extent.bytes, bytes, offset);
  }
  if (region.abandoned()) region.connection = client.connection;
  region.last_use = ++uses_;
  slice.object_ = region.object;
  slice.offset_ = static_cast<int64_t>(region.extent.offset + offset);
  slice.bytes_ = static_cast<int64_t>(bytes);
  return slice;
}

void Regions::Tend() {
  std::vector<std::shared_ptr<const SharedObject>> closing;
  std::unique_lock lock(mutex_);
  std::erase_if(regions_, [&](const auto& at) {
    const bool goes = at.second.abandoned() && at.second.object->IsUnlinked();
    if (goes) closing.push_back(at.second.object);
    return goes;
  });
  lock.unlock();
  closing.clear();
  pages_.ForgetFreed();
}

}  // namespace rondo
