#include "server/reloader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include "base/format.h"
#include "base/host_memory.h"
#include "base/text.h"
#include "server/loader/pipeline_loading.h"

namespace rondo {
namespace {

constexpr int64_t kMostPatience = 128;  // Polls.

bool AreSame(const Model& a, const Model& b) {
  if (a.version != b.version) return false;
  if (a.stamp == b.stamp) return true;
  if (a.is_pipeline() || b.is_pipeline()) return false;
  // An ONNX file also gives names and layouts, which its hash leaves out.
  return !a.from_onnx && !b.from_onnx && a.identity.hash == b.identity.hash &&
         a.stack().GradientNames() == b.stack().GradientNames() && a.batch_first == b.batch_first &&
         a.expects_sequences == b.expects_sequences && a.stack().padding_id == b.stack().padding_id;
}

// A model whose files are removed takes no new work, within a pipeline either.
bool HasItsMembers(const Model& model, const Runtime& runtime) {
  const auto is_served = [&](const auto& member) { return runtime.Find(member->name).has_value(); };
  return std::ranges::all_of(model.members, is_served);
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
    const Model* model = entry.served ? entry.served->model.get() : nullptr;
    stamp += Format("\n{} {}", model ? model->version : -1, model ? model->stamp : entry.refusal);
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

Result<std::shared_ptr<const Version>> Reloader::Place(Model model,
                                                       const CatalogEntry& present) const {
  const std::vector versions = present.versions();
  const auto same =
      std::ranges::find_if(versions, [&](const auto& at) { return AreSame(model, *at->model); });
  if (same == versions.end()) return runtime_.Place(std::move(model));
  if (!(*same)->lacked_memory) return *same;
  const auto placed = runtime_.Place(std::move(model));
  return placed && !(*placed)->lacked_memory ? *placed : *same;
}

Result<std::shared_ptr<const Version>> Reloader::Choose(const ModelFiles& files,
                                                        const std::string& stamp,
                                                        const CatalogEntry& before,
                                                        std::vector<Error>& refused) const {
  const auto served = [&](const std::string& name, std::string_view number) {
    return runtime_.Find(name, number).transform([](const auto& version) {
      return version->model;
    });
  };
  RONDO_ASSIGN(Model model, files.is_pipeline ? LoadPipeline(files, served)
                                              : LoadModel(files, limits_, refused));
  model.stamp = stamp + StampOfMembers(files);
  const int64_t version = before.served ? before.served->model->version : model.version;
  // The served version's own file has gone bad, and its last good state beats an older version.
  if (model.version < version && files.versions.contains(version) && files.policy.Allows(version))
    return before.served;
  return Place(std::move(model), before);
}

void Reloader::AddOlder(const ModelFiles& files, const std::string& stamp,
                        const CatalogEntry& before, CatalogEntry& entry,
                        std::vector<Error>& refused) const {
  const std::vector present = before.versions();
  for (const auto& [number, weights] : files.versions) {
    if (std::ssize(entry.older) + 1 >= files.policy.count) return;
    if (number >= entry.served->model->version || !files.policy.Allows(number)) continue;
    const auto loaded = std::ranges::find_if(present, [&](const auto& at) {
      return at->model->version == number && at->model->stamp == stamp;
    });
    const auto place = [&](Model model) {
      model.name = files.name;
      model.version = number;
      model.stamp = stamp;
      return Place(std::move(model), before);
    };
    if (const auto placed =
            LoadVersion({weights, files.config, {}, files.folder}, limits_).and_then(place)) {
      entry.older.push_back(*placed);
    } else if (loaded != present.end()) {  // Its files are the same, so the fault is a passing one.
      entry.older.push_back(*loaded);
    } else {
      refused.push_back(RefusalOf(number, placed.error()));
    }
  }
}

void Reloader::Take(const ModelFiles& files, Known& known) {
  const std::string& name = files.name;
  const CatalogEntry before = runtime_.EntryOf(name);
  const int64_t room = Room();
  CatalogEntry entry;
  std::vector<Error> refused;
  Status taken = Choose(files, known.seen, before, refused).transform([&](const auto& version) {
    entry.served = version;
    AddOlder(files, known.seen, before, entry, refused);
  });
  std::ranges::transform(refused, std::back_inserter(entry.notes), &Error::message);
  // The weights and the config that were read may not belong together.
  if (StampOf(files) != known.seen) taken = Invalid("its files changed while they were read");
  if (!taken && before.served && HasItsMembers(*before.served->model, runtime_)) {
    entry = before;
    entry.notes = {"the new files are refused: " + taken.error().message};
  } else if (!taken) {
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
  Announce(name, entry, entry.served != before.served);
  runtime_.Publish(name, std::move(entry));
}

void Reloader::Announce(const std::string& name, const CatalogEntry& entry, bool changed) {
  if (!entry.served) return spdlog::error("model {} is refused: {}", name, entry.refusal);
  if (changed) {
    const auto device = [](const auto& loaded) { return loaded->device().name(); };
    const auto devices =
        entry.served->loaded | std::views::transform(device) | std::ranges::to<std::vector>();
    metrics_.AddModel(name, devices, entry.served->model);
    spdlog::info("model {} version {} is on {}", name, entry.served->model->version, Join(devices));
    if (const Model& model = *entry.served->model; model.from_onnx) {
      spdlog::info("model {} is {}: {}", name, model.is_stack() ? "native" : "a graph",
                   model.engine_reason);
    }
    for (const std::string& note : entry.served->notes) spdlog::warn("model {}: {}", name, note);
  }
  for (const std::string& note : entry.notes) spdlog::warn("model {}: {}", name, note);
}

}  // namespace rondo
