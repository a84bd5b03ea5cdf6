#include "server/loader/triton/ensemble.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "base/text.h"
#include "server/loader/triton/settings.h"

namespace rondo {
namespace {

using Step = triton::Ensemble::Step;

constexpr int kMostSteps = 256;

void AddStage(const Step& step, v1::ModelConfig& config) {
  v1::StageConfig& stage = *config.add_pipeline();
  stage.set_model(step.model_name());
  if (step.has_model_version() && step.model_version() >= 0)
    stage.set_version(step.model_version());
  *stage.mutable_inputs() = step.input_map();
  *stage.mutable_outputs() = step.output_map();
}

// Triton's steps come in any order, and a stage comes after those that it takes from. What never
// gets its inputs comes last, for the pipeline's checks to name.
void AddStages(const triton::Ensemble& ensemble, v1::ModelConfig& config) {
  std::set<std::string> made;
  for (const v1::InputConfig& input : config.inputs()) made.insert(input.name());
  const auto is_ready = [&](const Step& step) {
    return std::ranges::all_of(step.input_map(),
                               [&](const auto& input) { return made.contains(input.second); });
  };
  for (std::vector left(ensemble.step().begin(), ensemble.step().end()); !left.empty();) {
    auto next = std::ranges::find_if(left, is_ready);
    if (next == left.end()) next = left.begin();
    AddStage(*next, config);
    for (const auto& [output, tensor] : next->output_map()) made.insert(tensor);
    left.erase(next);
  }
}

}  // namespace

Result<v1::ModelConfig> PipelineOfEnsemble(const triton::ModelConfig& ensemble) {
  if (!ensemble.has_ensemble_scheduling()) {
    return Invalid(
        "it has a config.pbtxt and no weights; put its ONNX file into a version's folder, as in "
        "1/model.onnx");
  }
  const int steps = ensemble.ensemble_scheduling().step_size();
  if (steps == 0 || steps > kMostSteps || ensemble.input().empty()) {
    return Invalid("config.pbtxt's ensemble needs an input, and from 1 to {} steps", kMostSteps);
  }
  if (ensemble.has_sequence_batching())
    return Invalid("config.pbtxt has sequence_batching for an ensemble; move that to its models");
  v1::ModelConfig config;
  RONDO_ASSIGN(*config.mutable_triton(), SettingsOf(ensemble, {}));
  for (const triton::Tensor& tensor : ensemble.input()) {
    v1::InputConfig& input = *config.add_inputs();
    input.set_name(tensor.name());
    for (const int64_t size : InnerShape(ensemble, tensor)) input.add_shape(size);
  }
  for (const triton::Tensor& tensor : ensemble.output()) config.add_outputs(tensor.name());
  AddStages(ensemble.ensemble_scheduling(), config);
  return config;
}

}  // namespace rondo
