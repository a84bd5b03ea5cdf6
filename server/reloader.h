// Keeps the runtime's models in step with their folder.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/result.h"
#include "server/loader/repository.h"
#include "server/runtime/runtime.h"
#include "server/telemetry/metrics.h"

namespace rondo {

// Any thread may call it, and calls take turns. The runtime and the metrics outlive it.
class Reloader {
 public:
  Reloader(std::filesystem::path folder, const LoadLimits& limits, Runtime& runtime,
           Metrics& metrics)
      : folder_(std::move(folder)), limits_(limits), runtime_(runtime), metrics_(metrics) {}

  // Takes every change now, and tries again what was refused. Returns, for each model whose newest
  // files are not served, its name and the reason.
  Result<std::vector<std::string>> Reload();

  // Takes the changes that the last poll saw too, so as to pass over files that are being written.
  // What found no memory is tried again once there is more, after ever more polls.
  void Poll();

  const LoadLimits& limits() const { return limits_; }

 private:
  // A stamp is empty for a model that the folder lacks.
  struct Known {
    std::string taken, seen;  // Stamps.
    std::string members;      // Of a pipeline: their stamp when it was taken.
    std::string problem;
    int64_t patience = 0, polls = 0;  // Before the next try, or zero for none; and since the last.
    int64_t room = 0;                 // The most that it has been tried with.
  };

  Status Scan(bool at_once);
  // It differs whenever a member has another main version.
  std::string StampOfMembers(const ModelFiles& files) const;
  // It grows as memory is freed, on the host or on a device.
  int64_t Room() const;
  bool IsWorthRetrying(Known& known) const;
  // Where the files are refused, the versions that are served stay.
  void Take(const ModelFiles& files, Known& known);
  // A pipeline, from the main versions of its members.
  Result<CatalogEntry> Compose(const ModelFiles& files, const std::string& stamp,
                               const CatalogEntry& before) const;
  void Announce(const std::string& name, const CatalogEntry& entry, const CatalogEntry& before);

  std::filesystem::path folder_;
  LoadLimits limits_;
  Runtime& runtime_;
  Metrics& metrics_;
  std::mutex mutex_;  // Guards the two below.
  std::map<std::string, Known> known_;
  bool unreadable_ = false;
};

}  // namespace rondo
