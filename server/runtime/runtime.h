// The models that a server has, and the devices that run them.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/model_name.h"
#include "server/model/model.h"
#include "server/model/snapshot.h"
#include "server/runtime/devices.h"
#include "server/runtime/loaded_model.h"
#include "server/runtime/shares.h"

namespace rondo {

// One version of a model, on its devices. It lasts as long as the catalog, a job or a sequence
// holds it or one of its loaded models.
struct Version : std::enable_shared_from_this<Version> {
  // The loaded model whose device has the least of that load.
  std::shared_ptr<LoadedModel> Least(int64_t (Device::*load)() const) const;
  int64_t sequences() const;
  std::vector<std::string> devices() const;
  // The version that takes a call by names which is in no sequence.
  const Version& For(const NamedViews& inputs) const;

  std::shared_ptr<void> lease;  // On the runtime's devices. It goes after the loaded models.
  std::shared_ptr<const Model> model;
  std::vector<std::unique_ptr<LoadedModel>> loaded;  // One at least.
  std::vector<std::string> notes;            // The model's, and of the devices that lack it.
  std::shared_ptr<const Version> stateless;  // Of the model's, where it has one.
  bool lacked_memory = false;                // Whether that kept it off a device.
};

// A model that the server found, served or not.
struct CatalogEntry {
  // Those that are served, the newest first.
  std::vector<std::shared_ptr<const Version>> versions() const;
  int64_t ShareOf(const Version& version) const;

  // The main version, which has the largest share. Null where the model is refused.
  std::shared_ptr<const Version> served;
  std::string refusal;
  std::vector<std::string> notes;
  std::vector<std::shared_ptr<const Version>> others;  // The newest comes first.
  Shares shares;  // Of the versions that have one. Empty where the main one takes all.
  std::map<int64_t, std::string> refused_versions;  // With the reasons.

  // Publish sets these two, which last from one entry of the model to the next.
  int64_t highest_version = 0;                   // That has been served.
  std::shared_ptr<std::atomic<uint64_t>> turns;  // How much work has been shared out.
};

// Asks for the version that a snapshot is of, which is on no device.
struct VersionRequest {
  std::string model, hash;
  int64_t number = 0;                 // Which it had then.
  std::optional<std::string> config;  // These two as the snapshot has them.
  int64_t frame = 0;
  std::function<bool()> abandoned;
  // Called on another thread, unless the request is abandoned.
  std::function<void(Result<std::shared_ptr<const Version>>)> done;
};

// Any thread may call it. Nothing holds a version when it is destroyed, but for jobs.
class Runtime {
 public:
  using Catalog = std::map<std::string, CatalogEntry, std::less<>>;

  explicit Runtime(Devices devices) : devices_(std::move(devices)) {}
  // Waits for the jobs, since one on any device keeps its version's loaded models on all.
  ~Runtime();

  // Puts the model on each device that has a kernel for it, while they go on serving.
  Result<std::shared_ptr<const Version>> Place(Model model) const;
  // For a model that is placed already, as `present`. It gives that, unless that lacked memory and
  // the model now has enough.
  std::shared_ptr<const Version> PlaceAgain(Model model,
                                            std::shared_ptr<const Version> present) const;

  // New work sees the change at once. Work that has begun keeps its version.
  void Publish(const std::string& name, CatalogEntry entry);
  void Remove(const std::string& name);
  // Lets sequences resume on it, for as long as something holds it.
  void AddRetired(const std::shared_ptr<const Version>& version);

  // Soon, each device gives back the memory that it keeps for later.
  void Trim() const;

  Catalog catalog() const;
  // Empty where there is no such model.
  CatalogEntry EntryOf(std::string_view name) const;
  std::vector<const Device*> devices() const;

  // The main version, or the one of that number. The error of a refused one gives the reason.
  Result<std::shared_ptr<const Version>> Find(std::string_view name,
                                              std::string_view number = {}) const;
  // The version for one new call or sequence: the one that it names, or the one whose turn it is.
  Result<std::shared_ptr<const Version>> Assign(ModelName name) const;
  // One that is served or retired.
  Result<std::shared_ptr<const Version>> FindFor(std::string_view name,
                                                 const Snapshot& snapshot) const;

  // The versions that are no longer served, and that sequences or jobs still hold: of one model, or
  // of all.
  std::vector<std::shared_ptr<const Version>> Retired(std::string_view name = {}) const;

 private:
  // For these two, the lock is held.
  Result<const CatalogEntry*> FindEntry(std::string_view name) const;
  void Retire(const std::shared_ptr<const Version>& version);

  Devices devices_;
  std::shared_ptr<std::promise<void>> lease_ = std::make_shared<std::promise<void>>();
  mutable std::shared_mutex mutex_;  // Guards the two below.
  Catalog catalog_;
  std::vector<std::weak_ptr<const Version>> retired_;
};

}  // namespace rondo
