#include "server/loader/pipeline/pipeline_model.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/pipeline/kinds.h"

namespace rondo {
namespace {

Status CheckKeys(v1::ModelConfig config) {
  if (config.pipeline().empty()) return Invalid(R"(its "pipeline" has no stage)");
  if (!config.inputs().empty()) {
    if (config.sample_rate() > 0)
      return Invalid(
          R"(a pipeline has a "sampleRate" for audio or "inputs" for tensors; keep one)");
    config.clear_inputs();
    config.clear_triton();
  } else if (config.sample_rate() < Pipeline::kLowestRate ||
             config.sample_rate() > Pipeline::kHighestRate) {
    return Invalid(
        R"(a pipeline needs the "sampleRate" that its first stage works at, from {} to {}, or )"
        R"(else the "inputs" that are its tensors)",
        Pipeline::kLowestRate, Pipeline::kHighestRate);
  }
  config.clear_pipeline();
  config.clear_sample_rate();
  config.clear_outputs();
  config.clear_precision();
  if (config.ByteSizeLong() == 0) return {};
  return Invalid(
      R"(a pipeline's config takes "sampleRate" or "inputs", "pipeline", "outputs" and "precision" )"
      "alone; move {} to a member's",
      Quoted(ConfigText(config)));
}

// Empty for the one that is served.
Result<std::string> VersionWanted(const v1::ModelConfig& config, const std::string& member) {
  std::optional<std::string> wanted;
  for (const v1::StageConfig& stage : config.pipeline()) {
    if (stage.model() != member) continue;
    std::string own = stage.has_version() ? std::to_string(stage.version()) : "";
    if (wanted.value_or(own) != own)
      return Invalid("its stages ask for two versions of {}; choose one", Quoted(member));
    wanted = std::move(own);
  }
  return wanted.value_or("");
}

// It rises whenever that of a member does.
int64_t VersionOf(pipeline::Members members) {
  int64_t version = 1;
  for (const std::shared_ptr<const Model>& member : members) {
    if (__builtin_add_overflow(version, member->version - 1, &version))
      return std::numeric_limits<int64_t>::max();
  }
  return std::max<int64_t>(version, 0);
}

}  // namespace

bool HasKeysOfPipeline(const v1::ModelConfig& config) {
  return !config.pipeline().empty() || config.sample_rate() > 0 || !config.outputs().empty() ||
         !config.inputs().empty() || !config.members().empty();
}

std::vector<std::string> MemberNames(const v1::ModelConfig& config) {
  std::vector<std::string> names;
  for (const v1::StageConfig& stage : config.pipeline()) {
    if (stage.has_model() && !std::ranges::contains(names, stage.model()))
      names.push_back(stage.model());
  }
  return names;
}

Result<Model> BuildPipeline(v1::ModelConfig config, const FindMember& find) {
  RONDO_TRY(CheckKeys(config));
  RONDO_ASSIGN(const DType precision, PrecisionOf(config));
  std::vector<std::shared_ptr<const Model>> members;
  for (const std::string& name : MemberNames(config)) {
    RONDO_ASSIGN(const std::string version, VersionWanted(config, name));
    const Result<std::shared_ptr<const Model>> member = find(name, version);
    if (!member)
      return Fail(member.error().code, "its member {} is not served: {}", Quoted(name),
                  member.error().message);
    v1::MemberVersion& listed = *config.add_members();
    listed.set_model(name);
    listed.set_version((*member)->version);
    listed.set_hash((*member)->identity.hash);
    listed.set_config((*member)->config);
    members.push_back(*member);
  }
  const auto build = config.inputs().empty() ? pipeline::BuildOfAudio : pipeline::BuildOfTensors;
  RONDO_ASSIGN(Model model, build(config, members, precision));
  model.version = VersionOf(members);
  model.config = ConfigBytes(config);
  model.precision = precision;
  model.members = std::move(members);
  return model;
}

}  // namespace rondo
