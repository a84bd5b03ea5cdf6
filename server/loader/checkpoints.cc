#include "server/loader/checkpoints.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"

namespace rondo {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OptimizerSettings, kind, learning_rate, momentum, beta1, beta2,
                                   epsilon, weight_decay, clip_norm)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrainerOrigin, version, hash, trainers)

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kFormatKey = "rondo.checkpoint";
constexpr const char* kTrainerKey = "rondo.trainer";
constexpr const char* kFormat = "1";

Result<fs::path> PathOf(const fs::path& folder, std::string_view caller, std::string_view name) {
  if (folder.empty()) {
    return Fail(Code::kFailedPrecondition,
                "the server has no folder of checkpoints (--checkpoints)");
  }
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  if (name.empty() || name.size() > 128 || name[0] == '.' || !std::ranges::all_of(name, plain)) {
    return Invalid(R"(the checkpoint's name is {}; it needs up to 128 letters, digits, "_", "-" )"
                   R"(and ".", but not "." first)",
                   Quoted(name));
  }
  std::string own;
  for (const unsigned char c : caller) {
    own += plain(c) && (c != '.' || !own.empty()) ? std::string(1, static_cast<char>(c))
                                                  : Format("%{:02X}", c);
  }
  return folder / own / Format("{}.safetensors", name);
}

auto GroupsOf(auto& state) {
  return std::array{std::pair(std::string("weight."), &state.weights),
                    std::pair(std::string("moment1."), &state.optimizer.first_moments),
                    std::pair(std::string("moment2."), &state.optimizer.second_moments),
                    std::pair(std::string("carried."), &state.carried)};
}

// JSON writes what is not finite as null.
double NumberOf(const Json& json) { return json.is_null() ? NAN : json.get<double>(); }

Result<TrainerState> ParseTrainer(const std::string& text) try {
  const Json json = Json::parse(text);
  TrainerState state{
      .model = json.at("model"),
      .frozen = json.at("frozen"),
      .optimizer = {.settings = json.at("optimizer"), .updates = json.at("updates")},
      .steps = json.at("steps"),
      .last = {.gradient_norm = NumberOf(json.at("gradient_norm")), .skipped = json.at("skipped")}};
  if (json.contains("loss")) state.last.loss = NumberOf(json["loss"]);
  if (json.contains("checksum")) state.last_checksum = json["checksum"].get<uint32_t>();
  state.seed = json.value("seed", uint64_t{0});
  state.layers = json.value("layers", "");
  state.origin = json.value("origin", TrainerOrigin());
  const std::optional precision = ParsePrecision(json.at("precision").get<std::string>());
  if (!precision || state.optimizer.updates < 0 || state.optimizer.updates > state.steps ||
      std::max(state.steps, state.origin.version) > int64_t{1} << 62) {
    return Invalid("the checkpoint's precision, its version or its count of steps is not sound");
  }
  state.precision = *precision;
  return state;
} catch (const Json::exception& error) {
  return Invalid("the checkpoint's settings do not parse: {}", Quoted(error.what()));
}

}  // namespace

Status WriteCheckpoint(const fs::path& folder, std::string_view caller, std::string_view name,
                       const TrainerState& state) {
  RONDO_ASSIGN(const fs::path path, PathOf(folder, caller, name));
  std::error_code ignored;  // Writing gives the error.
  if (fs::create_directory(path.parent_path(), ignored)) SyncFolder(folder);
  NamedTensors tensors;
  for (const auto& [prefix, group] : GroupsOf(state)) {
    for (const auto& [own, tensor] : *group) tensors[prefix + own] = tensor;
  }
  Json json = {{"model", state.model},
               {"precision", Name(state.precision)},
               {"frozen", state.frozen},
               {"optimizer", state.optimizer.settings},
               {"updates", state.optimizer.updates},
               {"steps", state.steps},
               {"gradient_norm", state.last.gradient_norm},
               {"skipped", state.last.skipped},
               {"seed", state.seed},
               {"layers", state.layers},
               {"origin", state.origin}};
  if (state.last_checksum) json["checksum"] = *state.last_checksum;
  if (state.last.loss) json["loss"] = *state.last.loss;
  return WriteSafetensors(path, tensors, {{kFormatKey, kFormat}, {kTrainerKey, json.dump()}});
}

Result<TrainerState> ReadCheckpoint(const fs::path& folder, std::string_view caller,
                                    std::string_view name) {
  RONDO_ASSIGN(const fs::path path, PathOf(folder, caller, name));
  Metadata metadata;
  RONDO_ASSIGN(NamedTensors tensors, ReadSafetensors(path, &metadata));
  if (!metadata.contains(kFormatKey))
    return Invalid("{} is no checkpoint of a trainer", Quoted(name));
  if (metadata[kFormatKey] != kFormat) {
    return Invalid("the checkpoint has format {}; this server reads format {}",
                   Quoted(metadata[kFormatKey]), kFormat);
  }
  RONDO_ASSIGN(TrainerState state, ParseTrainer(metadata[kTrainerKey]));
  const auto groups = GroupsOf(state);
  for (auto& [own, tensor] : tensors) {
    const auto* group =
        std::ranges::find_if(groups, [&](auto& at) { return own.starts_with(at.first); });
    if (group == groups.end()) return Invalid("the checkpoint has a stray tensor, {}", Quoted(own));
    (*group->second)[own.substr(group->first.size())] = std::move(tensor);
  }
  return state;
}

}  // namespace rondo
