#include "server/runtime/runtime.h"

#include <algorithm>
#include <mutex>
#include <ranges>

#include "base/format.h"
#include "base/text.h"
#include "server/model/runners.h"

namespace rondo {
namespace {

// Any other model with a stateless one has its state from a config, which makes it expect
// sequences.
bool IsStepOfCausalFile(const Model& model) { return model.stateless && !model.expects_sequences; }

int64_t NumberOf(const std::shared_ptr<const Version>& version) { return version->model->version; }

Result<std::shared_ptr<const Version>> FindNamed(const CatalogEntry& entry, ModelName name) {
  const auto text = [](const auto& version) { return std::to_string(NumberOf(version)); };
  if (text(entry.served) == name.version) return entry.served;
  const auto other = std::ranges::find(entry.others, name.version, text);
  if (other != entry.others.end()) return *other;
  for (const auto& [number, reason] : entry.refused_versions) {
    if (std::to_string(number) != name.version) continue;
    return Fail(Code::kFailedPrecondition, "version {} of model {} is refused: {}", number,
                Quoted(name.model), reason);
  }
  const std::vector versions = entry.versions();
  return Fail(Code::kNotFound,
              "version {} of model {} is not served here; the server has {}, and \"versions\" in "
              "the model's config can add others",
              Quoted(name.version), Quoted(name.model),
              Abridged(versions | std::views::transform(text)));
}

}  // namespace

std::shared_ptr<LoadedModel> Version::Least(int64_t (Device::*load)() const) const {
  const auto least =
      std::ranges::min_element(loaded, {}, [&](auto& at) { return (at->device().*load)(); });
  return {shared_from_this(), least->get()};
}

int64_t Version::sequences() const {
  return std::ranges::fold_left(loaded | std::views::transform(&LoadedModel::sequences), int64_t{0},
                                std::plus());
}

std::vector<std::string> Version::devices() const {
  const auto name = [](const auto& on) { return on->device().name(); };
  return loaded | std::views::transform(name) | std::ranges::to<std::vector>();
}

const Version& Version::For(const NamedViews& inputs) const {
  const auto is_input = [&](const std::string& name) {
    return std::ranges::contains(model->signature.inputs, name, &Port::name);
  };
  if (IsStepOfCausalFile(*model)) return *stateless;
  return !stateless || std::ranges::all_of(inputs | std::views::keys, is_input) ? *this
                                                                                : *stateless;
}

std::vector<std::shared_ptr<const Version>> CatalogEntry::versions() const {
  std::vector<std::shared_ptr<const Version>> all = others;
  if (served)
    all.insert(std::ranges::lower_bound(all, NumberOf(served), std::greater(), NumberOf), served);
  return all;
}

int64_t CatalogEntry::ShareOf(const Version& version) const {
  if (shares.empty()) return &version == served.get() ? 1 : 0;
  const auto found = shares.find(version.model->version);
  return found == shares.end() ? 0 : found->second;
}

Runtime::~Runtime() {
  std::unique_lock lock(mutex_);
  catalog_.clear();
  lock.unlock();
  // The last version to go breaks the promise.
  const std::future<void> unused = std::exchange(lease_, nullptr)->get_future();
  unused.wait();
}

Result<std::shared_ptr<const Version>> Runtime::Place(Model model) const {
  auto version = std::make_shared<Version>();
  version->lease = lease_;
  if (model.stateless) {
    Model stateless = *model.stateless;
    stateless.name = model.name;
    stateless.version = model.version;
    RONDO_ASSIGN(version->stateless, Place(std::move(stateless)));
    version->lacked_memory = version->stateless->lacked_memory;
  }
  version->model = std::make_shared<const Model>(std::move(model));
  version->notes = version->model->notes;
  // A graph can fail to fit a GPU in more ways than a stack, and the CPU takes it then.
  bool tries_cpu = !version->model->is_stack();
  const auto place = [&](Device& device) {
    if (auto loaded = device.Load(version->model, MakeRunner)) {
      version->loaded.push_back(*std::move(loaded));
    } else {
      version->notes.push_back(Format("not on {}: {}", device.name(), loaded.error().message));
      tries_cpu |= loaded.error().code == Code::kUnimplemented;
      version->lacked_memory |= loaded.error().code == Code::kResourceExhausted;
    }
    device.Trim();  // Of what tuning took.
  };
  for (const std::unique_ptr<Device>& device : devices_.chosen) place(*device);
  if (version->loaded.empty() && tries_cpu && devices_.fallback) place(*devices_.fallback);
  if (!version->loaded.empty()) return version;
  if (IsStepOfCausalFile(*version->model)) {
    Model whole = *std::exchange(version->stateless, nullptr)->model;
    whole.stamp = version->model->stamp;
    whole.no_streams_reason = Format("its step is {}", version->notes.back());
    whole.mixes_steps = true;
    return Place(std::move(whole));
  }
  return Fail(version->lacked_memory ? Code::kResourceExhausted : Code::kFailedPrecondition, "{}",
              Join(version->notes, "; "));
}

std::shared_ptr<const Version> Runtime::PlaceAgain(Model model,
                                                   std::shared_ptr<const Version> present) const {
  if (!present->lacked_memory) return present;
  const Result<std::shared_ptr<const Version>> placed = Place(std::move(model));
  return placed && !(*placed)->lacked_memory ? *placed : present;
}

void Runtime::Retire(const std::shared_ptr<const Version>& version) {
  std::erase_if(retired_, std::mem_fn(&std::weak_ptr<const Version>::expired));
  retired_.push_back(version);
}

void Runtime::AddRetired(const std::shared_ptr<const Version>& version) {
  const std::scoped_lock lock(mutex_);
  Retire(version);
}

void Runtime::Publish(const std::string& name, CatalogEntry entry) {
  const std::scoped_lock lock(mutex_);
  CatalogEntry& current = catalog_[name];
  const std::vector staying = entry.versions();
  for (const std::shared_ptr<const Version>& version : current.versions()) {
    if (!std::ranges::contains(staying, version)) Retire(version);
  }
  std::erase_if(retired_, [&](const std::weak_ptr<const Version>& retired) {
    return std::ranges::contains(staying, retired.lock());
  });
  entry.highest_version =
      std::max(current.highest_version, staying.empty() ? 0 : NumberOf(staying.front()));
  entry.turns = current.turns ? current.turns : std::make_shared<std::atomic<uint64_t>>();
  current = std::move(entry);
}

void Runtime::Remove(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (const auto removed = catalog_.extract(name)) {
    for (const std::shared_ptr<const Version>& version : removed.mapped().versions())
      Retire(version);
  }
}

void Runtime::Trim() const {
  for (const std::unique_ptr<Device>& device : devices_.chosen) device->Trim(/*even_if_busy=*/true);
  if (devices_.fallback) devices_.fallback->Trim(/*even_if_busy=*/true);
}

Runtime::Catalog Runtime::catalog() const {
  const std::shared_lock lock(mutex_);
  return catalog_;
}

CatalogEntry Runtime::EntryOf(std::string_view name) const {
  const std::shared_lock lock(mutex_);
  const auto found = catalog_.find(name);
  return found == catalog_.end() ? CatalogEntry() : found->second;
}

std::vector<const Device*> Runtime::devices() const {
  std::vector<const Device*> all(devices_.chosen.size());
  std::ranges::transform(devices_.chosen, all.begin(), &std::unique_ptr<Device>::get);
  if (devices_.fallback) all.push_back(devices_.fallback.get());
  return all;
}

Result<const CatalogEntry*> Runtime::FindEntry(std::string_view name) const {
  const auto found = catalog_.find(name);
  if (found == catalog_.end()) {
    return Fail(Code::kNotFound, "there is no model {}; the server has {}", Quoted(name),
                Abridged(catalog_ | std::views::keys));
  }
  if (found->second.served) return &found->second;
  return Fail(Code::kFailedPrecondition, "model {} is refused: {}", Quoted(name),
              found->second.refusal);
}

Result<std::shared_ptr<const Version>> Runtime::Find(std::string_view name,
                                                     std::string_view number) const {
  const std::shared_lock lock(mutex_);
  RONDO_ASSIGN(const CatalogEntry* entry, FindEntry(name));
  if (number.empty()) return entry->served;
  return FindNamed(*entry, {name, number});
}

Result<std::shared_ptr<const Version>> Runtime::Assign(ModelName name) const {
  const std::shared_lock lock(mutex_);
  RONDO_ASSIGN(const CatalogEntry* entry, FindEntry(name.model));
  if (!name.version.empty()) return FindNamed(*entry, name);
  if (entry->shares.size() < 2) return entry->served;
  const int64_t number =
      VersionOfTurn(entry->shares, entry->turns->fetch_add(1, std::memory_order_relaxed));
  const auto other = std::ranges::find(entry->others, number, NumberOf);
  return other == entry->others.end() ? entry->served : *other;
}

Result<std::shared_ptr<const Version>> Runtime::FindFor(std::string_view name,
                                                        const Snapshot& snapshot) const {
  std::vector versions = EntryOf(name).versions();
  // Two versions may have one hash, and a sequence then keeps its number.
  const auto own = std::ranges::find(versions, snapshot.model_version, NumberOf);
  if (own != versions.end()) std::iter_swap(versions.begin(), own);
  std::ranges::move(Retired(name), std::back_inserter(versions));
  for (std::shared_ptr<const Version>& version : versions) {
    if (snapshot.IsOf(*version->model)) return std::move(version);
  }
  return Fail(Code::kNotFound, "model {} has no version with that hash", Quoted(name));
}

std::vector<std::shared_ptr<const Version>> Runtime::Retired(std::string_view name) const {
  std::vector<std::shared_ptr<const Version>> versions;
  const std::shared_lock lock(mutex_);
  for (const std::weak_ptr<const Version>& retired : retired_) {
    std::shared_ptr<const Version> version = retired.lock();
    if (version && (name.empty() || version->model->name == name))
      versions.push_back(std::move(version));
  }
  return versions;
}

}  // namespace rondo
