#include "server/version_search.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <functional>
#include <new>
#include <utility>

#include "base/text.h"
#include "server/loader/model_hash.h"
#include "server/loader/pipeline_loading.h"

namespace rondo {
namespace {

constexpr size_t kMostSeen = 4096;               // Snapshots can bring any number of configs.
constexpr int64_t kWorkOfAnyPipeline = 1 << 27;  // In a step.

}  // namespace

VersionSearch::VersionSearch(Runtime& runtime, Metrics& metrics, Options options)
    : runtime_(runtime),
      metrics_(metrics),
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

// The snapshot's own number comes first. But versions can also be renumbered, so every other file
// follows. The folder's config comes before the snapshot's, since all callers may share that.
void VersionSearch::ListCandidates(Search& search) {
  const VersionRequest& request = search.request;
  const Runtime::Catalog catalog = runtime_.catalog();
  std::erase_if(known_, [&](const auto& at) { return !catalog.contains(at.first); });
  const Result<ModelFiles> files = FindModel(options_.folder, request.model);
  if (!files) return;
  search.stamp = StampOf(*files);
  Known& known = known_[files->name];
  if (std::exchange(known.stamp, search.stamp) != search.stamp || known.seen.size() > kMostSeen)
    known.seen.clear();

  const std::string digest =
      request.config ? HashOfParts(std::array{std::string_view(*request.config)}) : "";
  std::deque<Candidate>& untried = search.untried;
  const auto add = [&](int64_t number, const std::filesystem::path& weights) {
    untried.push_back({number, {{weights, files->ConfigOf(number), {}, files->folder}}});
    if (request.config) untried.push_back({number, {{weights}, digest}});
  };
  const int64_t own = request.number;
  const auto found = files->versions.find(own);
  if (found != files->versions.end()) add(own, found->second);
  if (found != files->versions.end() && !request.config) {
    // Its config may have changed since, in ways that can be undone.
    for (const DType precision : {DType::kF32, DType::kF16, DType::kBF16})
      untried.push_back({own, {{found->second, files->ConfigOf(own), precision}}});
    // A config in either place, and none.
    for (const std::string& config : {files->name + ".json", files->name + "/config.json"})
      untried.push_back({own, {{found->second, options_.folder / config}}});
    untried.push_back({own, {{found->second}}});
  }
  for (const auto& [number, weights] : files->versions) {
    if (number != own) add(number, weights);
  }
  for (const auto& weights : files->passed_over) add(ModelFiles::kNoVersion, weights);
}

std::optional<VersionSearch::Found> VersionSearch::Advance(Search& search) try {
  const VersionRequest& request = search.request;
  const Snapshot wanted{.model = request.model,
                        .model_hash = request.hash,
                        .config = request.config,
                        .frame = request.frame};
  Found present = runtime_.FindFor(request.model, wanted);
  if (present) return present;
  if (request.config && IsConfigOfPipeline(*request.config)) return Recompose(request, wanted);
  if (search.stamp.empty()) ListCandidates(search);
  Known& known = known_[request.model];
  const bool current = known.stamp == search.stamp;
  std::erase_if(search.untried, [&](const Candidate& candidate) {
    const auto found = known.seen.find(candidate.source);
    if (!current || found == known.seen.end()) return false;
    const Seen& seen = found->second;
    return seen.hash != request.hash || (request.config && seen.frame != request.frame);
  });
  if (search.untried.empty()) return std::unexpected(search.shortage.value_or(present.error()));

  const Candidate candidate = search.untried.front();
  const Candidate::Source& source = candidate.source;
  std::erase_if(search.untried, [&](const Candidate& at) { return at.source == source; });
  Result<Model> model =
      source.config_digest.empty() || !request.config
          ? LoadVersion(source.files, options_.limits)
          : LoadUnderConfig(source.files.weights, *request.config, options_.limits);
  if (!model) {
    spdlog::debug("model {} version {} does not load for a snapshot: {}", request.model,
                  candidate.number, model.error().message);
    const bool may_be_own =
        candidate.number == request.number || candidate.number == ModelFiles::kNoVersion;
    if (may_be_own && model.error().code == Code::kResourceExhausted)
      search.shortage = model.error();
    return std::nullopt;
  }
  if (current) known.seen[source] = {model->identity.hash, model->signature.frame};
  model->name = request.model;
  model->version = candidate.number;
  if (!wanted.IsOf(*model)) return std::nullopt;
  return Place(*std::move(model), known);
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

VersionSearch::Found VersionSearch::Recompose(const VersionRequest& request,
                                              const Snapshot& wanted) {
  // Callers can make up configs. One that is far heavier than the operator's is likely such.
  const std::shared_ptr<const Version> served = runtime_.EntryOf(request.model).served;
  const std::shared_ptr<const Model> own = served ? served->model : nullptr;
  if (own && !own->is_pipeline()) return Fail(Code::kNotFound, "the model is no pipeline");
  const auto loaded = [&](const v1::MemberVersion& member) -> std::shared_ptr<const Model> {
    const Found found =
        runtime_.FindFor(member.model(), {.model_hash = member.hash(), .config = member.config()});
    return found && (*found)->model->config == member.config() ? (*found)->model : nullptr;
  };
  RONDO_ASSIGN(Model model, LoadPipelineOfSnapshot(wanted.config.value_or(""),
                                                   {loaded, options_.folder, options_.limits}));
  model.name = request.model;
  if (!wanted.IsOf(model) || model.work > std::max(kWorkOfAnyPipeline, own ? 16 * own->work : 0))
    return Fail(Code::kNotFound, "the snapshot's config has another hash, or is too heavy");
  return Place(std::move(model), known_[request.model]);
}

VersionSearch::Found VersionSearch::Place(Model model, Known& known) {
  std::erase_if(known.loaded, std::mem_fn(&std::weak_ptr<const Version>::expired));
  // Callers can make up configs, and must not crowd out the folder's own with those.
  const int64_t others = std::ranges::count_if(known.loaded, [&](const auto& weak) {
    const std::shared_ptr<const Version> other = weak.lock();
    return other && other->model->has_callers_config == model.has_callers_config;
  });
  if (others >= options_.max_versions) {
    return Fail(Code::kResourceExhausted,
                "the snapshot needs version {} of model {}, and {} others are loaded for resumed "
                "sequences (--max-resumed-versions); try again once some have ended",
                model.version, Quoted(model.name), others);
  }
  RONDO_ASSIGN(std::shared_ptr<const Version> version, runtime_.Place(std::move(model)));
  spdlog::info("model {} version {} is loaded for a sequence that resumes{}", version->model->name,
               version->model->version,
               version->model->has_callers_config ? ", under its snapshot's config" : "");
  known.loaded.push_back(version);
  metrics_.AddVersion(version->model->name, version->model->version, version->devices(),
                      version->model);
  runtime_.AddRetired(version);
  return version;
}

}  // namespace rondo
