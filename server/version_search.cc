#include "server/version_search.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <new>
#include <utility>

#include "base/text.h"

namespace rondo {

VersionSearch::VersionSearch(Runtime& runtime, Options options)
    : runtime_(runtime),
      options_(std::move(options)),
      thread_(std::bind_front(&VersionSearch::Serve, this)) {}

void VersionSearch::Submit(VersionRequest request) {
  const std::scoped_lock lock(mutex_);
  searches_.push_back({std::move(request)});
  submitted_.notify_one();
}

void VersionSearch::Serve(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    if (!submitted_.wait(lock, stop, [&] { return !searches_.empty(); })) return;
    Search search = std::move(searches_.front());
    searches_.pop_front();
    lock.unlock();
    if (search.request.abandoned()) continue;
    if (std::optional<Found> found = Advance(search)) {
      search.request.done(*std::move(found));
    } else {
      lock.lock();
      searches_.push_back(std::move(search));
    }
  }
}

// The snapshot's own number comes first. Its config may have changed since, in ways that can be
// undone. But versions can also be renumbered, so every other file follows.
void VersionSearch::ListCandidates(Search& search) {
  const Runtime::Catalog catalog = runtime_.catalog();
  std::erase_if(known_, [&](const auto& at) { return !catalog.contains(at.first); });
  const Result<ModelFiles> files = FindModel(options_.folder, search.request.model);
  if (!files) return;
  search.stamp = StampOf(*files);
  Known& known = known_[files->name];
  if (std::exchange(known.stamp, search.stamp) != search.stamp) known.hashes.clear();

  const int64_t own = search.request.number;
  std::deque<Candidate>& untried = search.untried;
  if (const auto found = files->versions.find(own); found != files->versions.end()) {
    untried.push_back({own, {found->second, files->config}});
    for (const DType precision : {DType::kF32, DType::kF16, DType::kBF16})
      untried.push_back({own, {found->second, files->config, precision}});
    // A config in either place, and none.
    for (const std::string& config : {files->name + ".json", files->name + "/config.json"})
      untried.push_back({own, {found->second, options_.folder / config}});
    untried.push_back({own, {found->second}});
  }
  for (const auto& [number, weights] : files->versions) {
    if (number != own) untried.push_back({number, {weights, files->config}});
  }
  for (const auto& weights : files->passed_over) untried.push_back({own, {weights, files->config}});
}

std::optional<VersionSearch::Found> VersionSearch::Advance(Search& search) try {
  const VersionRequest& request = search.request;
  Found present = runtime_.FindByHash(request.model, request.hash);
  if (present) return present;
  if (search.stamp.empty()) ListCandidates(search);
  Known& known = known_[request.model];
  const bool current = known.stamp == search.stamp;
  std::erase_if(search.untried, [&](const Candidate& candidate) {
    const auto found = known.hashes.find(candidate.files);
    return current && found != known.hashes.end() && found->second != request.hash;
  });
  if (search.untried.empty()) return std::unexpected(search.shortage.value_or(present.error()));

  const Candidate candidate = std::move(search.untried.front());
  std::erase_if(search.untried, [&](const Candidate& at) { return at.files == candidate.files; });
  Result<Model> model = LoadVersion(candidate.files, options_.limits);
  if (!model) {
    spdlog::debug("model {} version {} does not load for a snapshot: {}", request.model,
                  candidate.number, model.error().message);
    if (model.error().code == Code::kResourceExhausted && candidate.number == request.number)
      search.shortage = model.error();
    return std::nullopt;
  }
  if (current) known.hashes[candidate.files] = model->identity.hash;
  if (model->identity.hash != request.hash) return std::nullopt;
  model->name = request.model;
  model->version = candidate.number;
  return Place(*std::move(model), known);
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

VersionSearch::Found VersionSearch::Place(Model model, Known& known) {
  std::erase_if(known.loaded, std::mem_fn(&std::weak_ptr<const Version>::expired));
  if (std::ssize(known.loaded) >= options_.max_versions) {
    return Fail(Code::kResourceExhausted,
                "the snapshot needs version {} of model {}, and {} others are loaded for resumed "
                "sequences (--max-resumed-versions); try again once some have ended",
                model.version, Quoted(model.name), known.loaded.size());
  }
  RONDO_ASSIGN(std::shared_ptr<const Version> version, runtime_.Place(std::move(model)));
  spdlog::info("model {} version {} is loaded for a sequence that resumes", version->model->name,
               version->model->version);
  known.loaded.push_back(version);
  runtime_.AddRetired(version);
  return version;
}

}  // namespace rondo
