#include "server/runtime/streams/imported_versions.h"

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

// With enough of the hash to tell versions apart.
std::string Describe(std::string_view model, int64_t version, std::string_view hash) {
  return Format("{} version {} (hash {})", Quoted(model), version, Quoted(hash.substr(0, 12)));
}

}  // namespace

const Snapshot* ImportedVersions::NextMissing() {
  for (; !unseen_.empty(); unseen_ = unseen_.subspan(1)) {
    const Result<Snapshot>& snapshot = unseen_.front().second;
    if (!snapshot || found_.contains(KeyOf(*snapshot))) continue;
    Found found = runtime_.FindFor(model_, *snapshot);
    if (!found) return &*snapshot;
    Supply(std::move(found));
  }
  return nullptr;
}

void ImportedVersions::Supply(Found found) {
  found_.emplace(KeyOf(*unseen_.front().second), std::move(found));
}

ImportedVersions::Found ImportedVersions::Of(const Snapshot& snapshot) const {
  const auto held = found_.find(KeyOf(snapshot));
  Found found = held == found_.end() ? runtime_.FindFor(model_, snapshot) : held->second;
  if (found || found.error().code != Code::kNotFound) return found;
  RONDO_ASSIGN(const std::shared_ptr<const Version> served, runtime_.Find(model_));
  const Model& model = *served->model;
  return Fail(Code::kFailedPrecondition,
              "the snapshot is of model {}; this server has {}; put that version back into its "
              "folder of models, with the config that it had",
              Describe(snapshot.model, snapshot.model_version, snapshot.model_hash),
              Describe(model.name, model.version, model.identity.hash));
}

}  // namespace rondo
