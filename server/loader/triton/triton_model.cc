#include "server/loader/triton/triton_model.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/folders.h"
#include "server/loader/triton/fields.h"
#include "server/loader/triton/file_names.h"
#include "server/loader/triton/interface.h"
#include "server/loader/triton/settings.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using States = google::protobuf::RepeatedPtrField<v1::StateConfig>;

bool IsOnnx(const fs::path& weights) { return absl::EndsWithIgnoreCase(weights.native(), ".onnx"); }

bool WasAlwaysServed(const fs::path& weights, const fs::path& folder) {
  return weights == folder.native() + ".onnx" ||
         (weights.filename() == "model.onnx" && weights.parent_path().parent_path() == folder);
}

// Of one sequence, in the model's input of that name. Absent where that is no state.
std::optional<Shape> ShapeOfState(const Model& model, const std::string& input) {
  if (!model.is_stack()) {
    const auto found = std::ranges::find(model.signature.states, input, &Port::name);
    return found == model.signature.states.end() ? std::nullopt : std::optional(found->shape);
  }
  const std::vector<Binding>& bindings = model.stack().bindings;
  const auto found = std::ranges::find(bindings, input, &Binding::name);
  return found == bindings.end() ? std::nullopt : std::optional(found->ShapeAt(1, 1));
}

// Triton's shapes have an axis for the batch where some files have none, so sizes decide.
Status CheckSizes(const Model& model, const States& states) {
  for (const v1::StateConfig& state : states) {
    const std::optional<Shape> own = ShapeOfState(model, state.input());
    if (!own) return Invalid("the model has no state {}", Quoted(state.input()));
    double wanted = 1;
    for (const uint32_t size : state.shape()) wanted *= size;
    if (static_cast<double>(Elements(*own)) == wanted) continue;
    return Invalid("{} is {} in the file, and needs {} values for one sequence",
                   Quoted(state.input()), ShapeText(*own), wanted);
  }
  return {};
}

// A shape would keep a bare stack from its own kernels, so shapes are set only where the file's own
// do not do. It leaves in `config` what it has built under.
Result<Model> BuildWithStates(v1::ModelConfig& config, const States& states,
                              const BuildUnder& build) {
  const auto attempt = [&]() -> Result<Model> {
    RONDO_ASSIGN(Model model, build(config));
    RONDO_TRY(CheckSizes(model, states));
    return model;
  };
  *config.mutable_state() = states;
  for (v1::StateConfig& state : *config.mutable_state()) state.clear_shape();
  Result<Model> model = attempt();
  if (!model && model.error().code != Code::kResourceExhausted) {
    *config.mutable_state() = states;
    model = attempt();
  }
  if (!model) model.error().message.insert(0, "with config.pbtxt's sequence_batching, ");
  return model;
}

// Its own sequences carry all its states already, so only their first values can differ.
Status AddStatesOfStack(const Model& stack, v1::ModelConfig config, const States& states,
                        const BuildUnder& build, TritonInterface& interface) {
  States pairs = states;
  for (v1::StateConfig& pair : pairs) {
    pair.clear_first();
    pair.clear_keep_output();
  }
  RONDO_ASSIGN(const Model plain, BuildWithStates(config, pairs, build));
  if (!plain.is_stack()) {
    return Invalid(
        "config.pbtxt's sequence_batching carries other states than the model's own sequences, "
        "which carry all");
  }
  config.set_graph(true);
  RONDO_ASSIGN(Model graph, BuildWithStates(config, states, build));
  interface.with_states = std::make_shared<const Model>(std::move(graph));
  for (const v1::StateConfig& state : states) {
    if (state.first().empty()) continue;
    const Shape shape = ShapeOfState(stack, state.input()).value_or(Shape());
    std::vector<float> values(state.first().begin(), state.first().end());
    values.resize(Elements(shape));
    interface.first_states[state.input()] = Tensor::FromFloats(shape, values);
  }
  return {};
}

Result<Model> BuildUnderSettings(v1::ModelConfig config, const BuildUnder& build) {
  const v1::TritonSettings settings = config.triton();
  config.clear_triton();
  const bool has_states = !settings.state().empty();
  std::optional<Model> file;
  if (!has_states || settings.beside_file()) {
    v1::ModelConfig plain = config;
    if (has_states) plain.clear_frame();
    RONDO_ASSIGN(file, build(plain));
  }
  const bool as_it_is = file && (!has_states || file->is_stack());
  RONDO_ASSIGN(Model model, as_it_is ? *file : BuildWithStates(config, settings.state(), build));
  // A well-known file has more inputs and outputs as it is stored.
  RONDO_ASSIGN(TritonInterface interface,
               InterfaceOf(settings, as_it_is ? model.listed_signature() : model.signature));
  if (!as_it_is) {
    interface.config = ConfigText(config);
  } else if (has_states && settings.state(0).input() == kEmptyState) {
    model.notes.emplace_back(
        "its sequences carry its recurrent state, which under this config.pbtxt Triton's do not");
  } else if (has_states) {
    RONDO_TRY(AddStatesOfStack(model, config, settings.state(), build, interface));
  }
  model.triton = std::make_shared<const TritonInterface>(std::move(interface));
  if (file && (!as_it_is || file->stateless)) {
    Model stored = file->as_stored();
    stored.triton = model.triton;
    model.stateless = std::make_shared<const Model>(std::move(stored));
  }
  return model;
}

// Only the engine proves that a state's next value has its size.
Status RefuseGrowingStates(const triton::ModelConfig& triton, const Model& model) {
  for (const auto& state : triton.sequence_batching().state()) {
    if (!std::holds_alternative<Fallback>(model.computation) ||
        !std::ranges::contains(state.dims(), kAnySize))
      continue;
    return Invalid(
        "config.pbtxt's state {} has -1 in its dims, and Rondo's states keep their sizes; give "
        "those if it does too. As it is, {}",
        Quoted(state.input_name()), model.engine_reason);
  }
  return {};
}

// 0.1.0 had "constants" stand in for control inputs.
void DropConstants(const v1::ModelConfig& config, v1::TritonSettings& settings) {
  const auto is_fixed = [&](std::string_view name) { return config.constants().contains(name); };
  using google::protobuf::erase_if;
  erase_if(*settings.mutable_state(), [&](const auto& at) { return is_fixed(at.input()); });
  erase_if(*settings.mutable_end(), [&](const auto& at) { return is_fixed(at.input()); });
  erase_if(*settings.mutable_inputs(), [&](const auto& at) { return is_fixed(at.name()); });
  erase_if(*settings.mutable_sequence_id(), is_fixed);
}

Result<Model> Follow(const fs::path& weights, const fs::path& folder, v1::ModelConfig& config,
                     const BuildUnder& build) {
  RONDO_ASSIGN(const triton::ModelConfig triton, ReadTritonModel(folder));
  if (triton.has_ensemble_scheduling())
    return Invalid("config.pbtxt has ensemble_scheduling, which is for a folder with no weights");
  if (const fs::path named = weights.parent_path() / triton.default_model_filename();
      named.has_filename() && named != weights && IsThere(named) &&
      WasAlwaysServed(weights, folder)) {
    return Invalid("config.pbtxt's default_model_filename is {}; to serve that, take {} away",
                   Quoted(triton.default_model_filename()), JsonString(weights.native()));
  }
  RONDO_ASSIGN(v1::TritonSettings settings, SettingsOf(triton, folder));
  DropConstants(config, settings);
  if (settings.ByteSizeLong() > 0) {
    if (!IsOnnx(weights)) return Invalid("config.pbtxt's states and shapes are for an ONNX file");
    if (!config.state().empty() || !config.held().empty() || config.overlap() > 0 ||
        config.batch_axis() > 0) {
      return Invalid("the config in JSON says what a sequence holds, and wins over config.pbtxt");
    }
    settings.set_beside_file(WasAlwaysServed(weights, folder));
    *config.mutable_triton() = std::move(settings);
  }
  RONDO_ASSIGN(Model model,
               config.has_triton() ? BuildUnderSettings(config, build) : build(config));
  RONDO_TRY(RefuseGrowingStates(triton, model));
  std::ranges::move(NotesOnTuning(triton), std::back_inserter(model.notes));
  return model;
}

}  // namespace

Result<Model> BuildWithTriton(const fs::path& weights, const TritonFolder& folder,
                              v1::ModelConfig& config, const BuildUnder& build) {
  if (config.has_triton()) return BuildUnderSettings(config, build);
  if (folder.path.empty() || !IsThere(folder.path / kTritonConfigName)) return build(config);
  Result<Model> followed = Follow(weights, folder.path, config, build);
  // A passing shortage must not decide what the model computes.
  if (followed || followed.error().code == Code::kResourceExhausted) return followed;
  config.clear_triton();
  RONDO_ASSIGN(Model model, build(config));
  const std::string& cause = followed.error().message;
  if (!folder.has_json && IsOnnx(weights) && !WasAlwaysServed(weights, folder.path))
    return Invalid("{}; change that, or add a config.json to serve the file without it", cause);
  model.notes.push_back(Format("the file is served without config.pbtxt's settings: {}", cause));
  if (model.signature.states.empty()) model.no_streams_reason = cause;
  return model;
}

}  // namespace rondo
