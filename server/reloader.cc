#include "server/reloader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include "base/format.h"
#include "base/host_memory.h"
#include "base/text.h"
#include "rondo/v1/config.pb.h"
#include "server/loader/pipeline_loading.h"
#include "server/version_set.h"

namespace rondo {
namespace {

constexpr int64_t kMostPatience = 128;  // Polls.

// A model whose files are removed takes no new work, within a pipeline either.
bool HasItsMembers(const Model& model, const Runtime& runtime) {
  v1::ModelConfig config;
  if (!model.is_pipeline() || !config.ParseFromString(model.config)) return true;
  return std::ranges::all_of(config.pipeline(), [&](const v1::StageConfig& stage) {
    const std::string number = stage.has_version() ? std::to_string(stage.version()) : "";
    return !stage.has_model() || runtime.Find(stage.model(), number).has_value();
  });
}

std::string StampOfMember(const Model& model) {
  return Format("\n{} {}", model.version, model.stamp);
}

}  // namespace

Result<std::vector<std::string>> Reloader::Reload() {
  const std::scoped_lock lock(mutex_);
  RONDO_TRY(Scan(/*at_once=*/true));
  std::vector<std::string> problems;
  for (const auto& [name, known] : known_) {
    if (!known.problem.empty()) problems.push_back(Format("{}: {}", name, known.problem));
  }
  return problems;
}

void Reloader::Poll() {
  const std::scoped_lock lock(mutex_);
  const Status scanned = Scan(/*at_once=*/false);
  if (!std::exchange(unreadable_, !scanned) && !scanned) {
    spdlog::warn("{}; the models stay as they are", scanned.error().message);
  }
}

Status Reloader::Scan(bool at_once) {
  RONDO_ASSIGN(const std::vector<ModelFiles> found, FindModels(folder_));
  std::erase_if(known_, [&](auto& at) {
    const auto& [name, known] = at;
    if (std::ranges::contains(found, name, &ModelFiles::name)) return false;
    if (!at_once && !known.seen.empty()) return false;
    runtime_.Remove(name);
    if (!known.taken.empty()) spdlog::info("model {} is gone from the folder", name);
    return true;
  });
  std::map<std::string, std::string> seen;
  for (auto& [name, known] : known_) seen[name] = std::exchange(known.seen, {});
  for (const ModelFiles& files : found) {
    Known& known = known_[files.name];
    known.seen = StampOf(files);
    const bool changed = known.seen != known.taken;
    const bool due = changed ? known.seen == seen[files.name]
                             : known.members != StampOfMembers(files) || IsWorthRetrying(known);
    if (due || (at_once && (changed || !known.problem.empty() || known.patience > 0)))
      Take(files, known);
  }
  return {};
}

std::string Reloader::StampOfMembers(const ModelFiles& files) const {
  std::string stamp;
  for (const std::string& name : files.members) {
    const CatalogEntry entry = runtime_.EntryOf(name);
    stamp += entry.served ? StampOfMember(*entry.served->model) : entry.refusal;
    for (const auto& version : entry.others) stamp += StampOfMember(*version->model);
  }
  return stamp;
}

int64_t Reloader::Room() const {
  int64_t room = HostMemory::Room();
  for (const Device* device : runtime_.devices()) room -= device->pool().bytes_in_use();
  return room;
}

bool Reloader::IsWorthRetrying(Known& known) const {
  if (known.patience == 0 || ++known.polls % known.patience != 0) return false;
  // The first tries are for a shortage that came and went during the load.
  return known.patience <= 2 || Room() - known.room > HostMemory::kLargeBytes;
}

Result<CatalogEntry> Reloader::Compose(const ModelFiles& files, const std::string& stamp,
                                       const CatalogEntry& before) const {
  const auto served = [&](const std::string& name, std::string_view number) {
    return runtime_.Find(name, number).transform([](const auto& version) {
      return version->model;
    });
  };
  RONDO_ASSIGN(Model model, LoadPipeline(files, served));
  model.stamp = stamp;
  for (const auto& member : model.members) model.stamp += StampOfMember(*member);
  if (before.served && before.served->model->stamp == model.stamp)
    return CatalogEntry{runtime_.PlaceAgain(std::move(model), before.served)};
  RONDO_ASSIGN(std::shared_ptr<const Version> version, runtime_.Place(std::move(model)));
  return CatalogEntry{std::move(version)};
}

void Reloader::Take(const ModelFiles& files, Known& known) {
  const std::string& name = files.name;
  const CatalogEntry before = runtime_.EntryOf(name);
  const int64_t room = Room();
  VersionSet versions(runtime_, files, limits_);
  Result<CatalogEntry> taken =
      files.is_pipeline ? Compose(files, known.seen, before) : versions.Load();
  std::vector<Error> refused = versions.problems();
  // The weights and the config that were read may not belong together.
  if (StampOf(files) != known.seen) taken = Invalid("its files changed while they were read");
  CatalogEntry entry;
  if (taken) {
    entry = *taken;
    std::ranges::transform(refused, std::back_inserter(entry.notes), &Error::message);
  } else if (before.served && HasItsMembers(*before.served->model, runtime_)) {
    entry = before;
    entry.notes = {"the new files are refused: " + taken.error().message};
  } else {
    entry = {.refusal = taken.error().message};
  }
  if (!taken) refused.push_back(taken.error());
  const bool again = std::exchange(known.taken, known.seen) == known.seen;
  const bool lacked_memory =
      std::ranges::contains(refused, Code::kResourceExhausted, &Error::code) ||
      std::ranges::any_of(entry.versions(), &Version::lacked_memory);
  known.patience =
      lacked_memory ? std::clamp<int64_t>(again ? 2 * known.patience : 0, 1, kMostPatience) : 0;
  known.polls = 0;
  known.members = StampOfMembers(files);
  known.room = again ? std::max(known.room, room) : room;
  known.problem = entry.refusal + Join(entry.notes, "; ");
  std::ranges::copy(files.notes, std::back_inserter(entry.notes));
  metrics_.RecordLoad(known.problem.empty());
  Announce(name, entry, before);
  runtime_.Publish(name, std::move(entry));
}

void Reloader::Announce(const std::string& name, const CatalogEntry& entry,
                        const CatalogEntry& before) {
  if (!entry.served) return spdlog::error("model {} is refused: {}", name, entry.refusal);
  const std::vector earlier = before.versions();
  for (const std::shared_ptr<const Version>& version : entry.versions()) {
    if (std::ranges::contains(earlier, version)) continue;
    const Model& model = *version->model;
    metrics_.AddVersion(name, model.version, version->devices(), version->model);
    spdlog::info("model {} version {} is on {}", name, model.version, Join(version->devices()));
    if (model.from_onnx) {
      spdlog::info("model {} is {}: {}", name, model.is_stack() ? "native" : "a graph",
                   model.engine_reason);
    }
    for (const std::string& note : version->notes) spdlog::warn("model {}: {}", name, note);
  }
  if (entry.shares != before.shares) {
    const auto part = [](const auto& of) {
      return Format("{} to version {}", of.second, of.first);
    };
    spdlog::info("model {} gives new work {}", name,
                 entry.shares.size() < 2
                     ? Format("to version {}", entry.served->model->version)
                     : "in the ratio of " + Join(entry.shares | std::views::transform(part)));
  }
  for (const std::string& note : entry.notes) spdlog::warn("model {}: {}", name, note);
}

}  // namespace rondo
