#include "server/reloader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

bool AreSame(const Model& a, const Model& b) {
  // An ONNX file also gives names and layouts, which its hash leaves out.
  return !a.from_onnx && !b.from_onnx && a.version == b.version &&
         a.identity.hash == b.identity.hash &&
         a.stack().GradientNames() == b.stack().GradientNames() && a.batch_first == b.batch_first &&
         a.expects_sequences == b.expects_sequences && a.stack().padding_id == b.stack().padding_id;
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
    if (at_once ? changed || !known.problem.empty() : changed && known.seen == seen[files.name]) {
      Take(files, known);
    }
  }
  return {};
}

Result<std::shared_ptr<const Version>> Reloader::Choose(
    const ModelFiles& files, const std::shared_ptr<const Version>& served,
    std::vector<std::string>& refused) const {
  RONDO_ASSIGN(Model model, LoadModel(files, limits_, refused));
  if (served) {
    const int64_t version = served->model->version;
    // The served version's own file has gone bad, and its last good state beats an older version.
    const bool older =
        model.version < version && files.versions.contains(version) && files.policy.Allows(version);
    if (older || AreSame(model, *served->model)) return served;
  }
  return runtime_.Place(std::move(model));
}

void Reloader::AddOlder(const ModelFiles& files, const CatalogEntry& before,
                        CatalogEntry& entry) const {
  const std::vector present = before.versions();
  for (const auto& [number, weights] : files.versions) {
    if (std::ssize(entry.older) + 1 >= files.policy.count) return;
    if (number >= entry.served->model->version || !files.policy.Allows(number)) continue;
    const auto place = [&](Model model) -> Result<std::shared_ptr<const Version>> {
      model.name = files.name;
      model.version = number;
      const auto same =
          std::ranges::find_if(present, [&](const auto& at) { return AreSame(model, *at->model); });
      return same == present.end() ? runtime_.Place(std::move(model)) : *same;
    };
    if (const auto placed = LoadVersion({weights, files.config}, limits_).and_then(place)) {
      entry.older.push_back(*placed);
    } else {
      entry.notes.push_back(Format("version {} is refused: {}", number, placed.error().message));
    }
  }
}

void Reloader::Take(const ModelFiles& files, Known& known) {
  const std::string& name = files.name;
  const CatalogEntry before = runtime_.EntryOf(name);
  CatalogEntry entry;
  const Result<std::shared_ptr<const Version>> chosen = Choose(files, before.served, entry.notes);
  Status taken = chosen.transform([&](const auto& version) {
    entry.served = version;
    AddOlder(files, before, entry);
  });
  // The weights and the config that were read may not belong together.
  if (StampOf(files) != known.seen) taken = Invalid("its files changed while they were read");
  if (!taken && before.served) {
    entry = before;
    entry.notes = {"the new files are refused: " + taken.error().message};
  } else if (!taken) {
    entry = {.refusal = taken.error().message};
  }
  known.taken = known.seen;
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
