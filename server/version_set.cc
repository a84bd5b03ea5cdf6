#include "server/version_set.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

bool AreSame(const Model& a, const Model& b) {
  if (a.stamp == b.stamp) return true;
  // An ONNX file also gives names and layouts, which its hash leaves out.
  return !a.from_onnx && !b.from_onnx && !b.is_pipeline() && a.identity.hash == b.identity.hash &&
         a.stack().GradientNames() == b.stack().GradientNames() && a.batch_first == b.batch_first &&
         a.expects_sequences == b.expects_sequences && a.stack().padding_id == b.stack().padding_id;
}

// `versions` has the newest first, and so that is the main one among equals.
void Arrange(std::vector<std::shared_ptr<const Version>> versions, const Shares& shares,
             CatalogEntry& entry) {
  const auto share = [&](const auto& of) {
    return shares.empty() ? 0 : shares.at(of->model->version);
  };
  for (const std::shared_ptr<const Version>& version : versions) {
    if (share(version) > 0) entry.shares[version->model->version] = share(version);
  }
  const auto main = std::ranges::max_element(versions, {}, share);
  entry.served = *main;
  versions.erase(main);
  entry.others = std::move(versions);
}

}  // namespace

Result<CatalogEntry> VersionSet::Load() {
  if (!files_.refusal.empty()) return Invalid("{}", files_.refusal);
  RONDO_ASSIGN(const Shares shares, ReadShares(files_));
  if (files_.stands_in) RONDO_TRY(CheckStandIn());
  const bool listed = !shares.empty();
  CatalogEntry entry;
  std::vector<std::shared_ptr<const Version>> versions;
  std::optional<Error> newest_error;
  for (const int64_t number : files_.versions | std::views::keys) {
    if (listed ? !shares.contains(number) : !files_.stands_in && !files_.policy.Allows(number))
      continue;
    if (!listed && std::ssize(versions) == files_.policy.count) break;
    if (Found found = LoadOrKeep(number)) {
      versions.push_back(*std::move(found));
    } else {
      entry.refused_versions[number] = found.error().message;
      if (!newest_error) newest_error = found.error();
    }
  }
  const auto is_missing = [&](int64_t number) { return !files_.versions.contains(number); };
  auto missing = shares | std::views::keys | std::views::filter(is_missing) |
                 std::views::transform([](int64_t number) { return std::to_string(number); });
  if (!missing.empty()) {
    problems_.emplace_back(
        Code::kNotFound,
        Format(R"("versions" lists version {}, which the folder lacks; add it, or change that)",
               Abridged(missing)));
  }
  if (!versions.empty()) Arrange(std::move(versions), shares, entry);
  if (listed && entry.shares.empty()) {
    return Invalid("no version with a share can be served: {}",
                   Join(problems_ | std::views::transform(&Error::message), "; "));
  }
  if (entry.served) return entry;
  return std::unexpected(newest_error.value_or(Error{Code::kNotFound, "it has no version"}));
}

Status VersionSet::CheckStandIn() const {
  const int64_t number = files_.versions.begin()->first;
  const std::shared_ptr<const Version> served = runtime_.EntryOf(files_.name).served;
  if (!served || served->model->version == number) return {};
  return Invalid("{} does not ask for version {}, the only one in the folder; change that",
                 kTritonConfigName, number);
}

VersionSet::Found VersionSet::LoadOrKeep(int64_t number) {
  std::shared_ptr<const Version> served =
      runtime_.Find(files_.name, std::to_string(number)).value_or(nullptr);
  const Result<std::string> stamp = StampOfVersion(files_, number);
  Found found = stamp.and_then([&](const std::string& own) { return Read(number, own, served); });
  if (found) return found;
  const auto& [code, cause] = found.error();
  if (!served) {
    problems_.emplace_back(code, Format("version {} is refused: {}", number, cause));
    return found;
  }
  // With the same files, the fault is a passing one.
  if (stamp != served->model->stamp) {
    problems_.emplace_back(code,
                           Format("the new files of version {} are refused: {}", number, cause));
  }
  return served;
}

VersionSet::Found VersionSet::Read(int64_t number, const std::string& stamp,
                                   const std::shared_ptr<const Version>& served) const {
  // A rollback takes a version that its sequences have kept in memory.
  std::vector present = runtime_.Retired(files_.name);
  if (served) present.insert(present.begin(), served);
  for (std::shared_ptr<const Version>& version : present) {
    const Model& model = *version->model;
    if (model.version == number && model.stamp == stamp && !version->lacked_memory)
      return std::move(version);
  }
  RONDO_ASSIGN(Model model, LoadModel(files_, number, limits_));
  model.stamp = stamp;
  if (!served || !AreSame(model, *served->model)) return runtime_.Place(std::move(model));
  return runtime_.PlaceAgain(std::move(model), served);
}

}  // namespace rondo
