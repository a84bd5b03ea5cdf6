#include "server/loader/onnx/onnx_model.h"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "base/format.h"
#include "base/host_memory.h"
#include "server/loader/config.h"
#include "server/loader/model_hash.h"
#include "server/loader/native_model.h"
#include "server/loader/onnx/causal/step_file.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/gradients.h"
#include "server/loader/onnx/graph_model.h"
#include "server/loader/onnx/rewrite.h"
#include "server/loader/onnx/stack/recogniser.h"
#include "server/loader/onnx/well_known.h"

namespace rondo {
namespace {

constexpr std::string_view kUseSafetensors = "save the module's state_dict as safetensors instead";

// The keys that came after the first release. Each counts only where it is set, so that every
// earlier config keeps its hash.
std::string LaterSettings(const v1::ModelConfig& config) {
  std::string settings;
  const auto add = [&](std::string_view key, const std::string& input, const auto& values) {
    for (const auto value : values) settings += Format("{} {} {}\n", key, input, value);
  };
  for (const v1::StateConfig& pair : config.state()) {
    if (pair.keep_output()) settings += Format("keep {}\n", pair.output());
    if (pair.has_next()) settings += Format("next {} {}\n", pair.input(), pair.next());
    add("first", pair.input(), pair.first());
    add("size", pair.input(), pair.shape());
  }
  for (const v1::HeldConfig& held : config.held()) {
    settings += Format("held {}\n", held.input());
    add("size", held.input(), held.shape());
  }
  return settings;
}

// All that decides what a sequence of the graph computes.
std::string HashOfGraph(std::string_view bytes, onnx::Model& file, const v1::ModelConfig& config) {
  std::string settings = Format("overlap {}\n", config.overlap());
  for (const v1::StateConfig& pair : config.state())
    settings += Format("state {} {}\n", pair.input(), pair.output());
  for (const auto& [name, value] :
       std::map<std::string, double>(config.constants().begin(), config.constants().end())) {
    settings += Format("constant {} {}\n", name, value);
  }
  settings += LaterSettings(config);
  if (!config.precision().empty() && config.precision() != "f32")
    settings += Format("precision {}\n", config.precision());
  std::vector<std::string_view> parts = {settings, bytes};
  std::ignore = onnx::ForEach<onnx::Tensor>(file, [&](const onnx::Tensor& tensor) {
    parts.push_back(tensor.raw_data());  // Which may have come from another file.
    return Status();
  });
  return HashOfParts(parts);
}

Result<BareStack> FindStack(const onnx::Model& file, const v1::ModelConfig& config,
                            const LoadLimits& limits) {
  if (config.graph()) return Invalid("its config asks for the graph");
  if (onnx::IsSavedModule(file)) return Invalid("rondo.save has written it as a graph");
  if (config.overlap() > 0) return Invalid("its config has an overlap");
  if (!LaterSettings(config).empty()) return Invalid("its config holds more than a plain state");
  return onnx::RecogniseStack(file, config, limits.memory_bytes);
}

// A file that fixes its steps at one describes a step, and says nothing of how sequences lie.
bool TakesSequencesBatchFirst(const Model& model) {
  return model.is_stack() && std::ranges::any_of(model.stack().bindings, [](const Binding& input) {
           return input.role == Binding::Role::kX && input.order == Binding::Order::kBatchFirst &&
                  input.port().shape[1] != 1;
         });
}

Result<Model> Choose(onnx::Model file, const onnx::Graph& declared, const v1::ModelConfig& config,
                     std::string graph_hash, const LoadLimits& limits) {
  Result<BareStack> stack = FindStack(file, config, limits);
  if (stack) {
    if (config.frame() > 0) {
      return Invalid(R"(the file is a native model, which takes no "frame"; remove that from the )"
                     R"(config, or add "graph": true)");
    }
    Model model = ModelOfStack(*std::move(stack), config);
    model.engine_reason = "its nodes are proven to be a bare stack";
    RONDO_TRY(onnx::AddGradientsToStack(std::move(file), config, limits, model));
    return model;
  }
  RONDO_ASSIGN(Model model, onnx::BuildGraphModel(std::move(file), declared, config,
                                                  std::move(graph_hash), limits));
  if (model.engine_reason.empty()) model.engine_reason = stack.error().message;
  return model;
}

Status Normalize(onnx::Model& file, const v1::ModelConfig& config) {
  RONDO_TRY(onnx::FixConstants(file, config));
  onnx::RemoveBatchFirstLayouts(file);
  onnx::ForgetInnerShapes(file);
  return {};
}

Result<Model> Build(std::string_view bytes, const std::filesystem::path& folder,
                    const v1::ModelConfig& config, const LoadLimits& limits) {
  if (!config.before().empty() || !config.after().empty() || config.has_recurrent() ||
      !config.ignore().empty()) {
    return Invalid(
        R"(an ONNX file has its own layers, so its config takes no "before", "recurrent", "after" or "ignore")");
  }
  RONDO_ASSIGN(onnx::Model file,
               onnx::Parse(bytes, {folder, limits.file_bytes - std::ssize(bytes)}));
  std::string hash = HashOfGraph(bytes, file, config);
  onnx::Graph declared;
  *declared.mutable_input() = file.graph().input();
  *declared.mutable_output() = file.graph().output();
  RONDO_TRY(Normalize(file, config));

  const bool from_pytorch = file.producer_name() == "pytorch";
  const auto resets_before = [](const onnx::Node& node) {
    return node.op_type() == "GRU" && onnx::IntegerAttribute(node, "linear_before_reset", 0) == 0;
  };
  const bool suspect = from_pytorch && std::ranges::any_of(file.graph().node(), resets_before);
  Result<Model> model = Choose(std::move(file), declared, config, std::move(hash), limits);
  if (!model) {
    if (from_pytorch && model.error().message.starts_with("ONNX Runtime")) {
      model.error().message += Format("; {}", kUseSafetensors);
    }
    return model;
  }

  model->from_onnx = true;
  model->batch_first =
      config.has_batch_first() ? config.batch_first() : TakesSequencesBatchFirst(*model);
  model->expects_sequences = config.expects_sequences() || !config.state().empty() ||
                             !config.held().empty() || config.overlap() > 0;
  if (suspect) {
    model->notes.push_back(Format(
        "its GRU has linear_before_reset=0 and is served so, but PyTorch's GRU computes with 1, so "
        "the exporter is likely at fault; {}",
        kUseSafetensors));
  }
  return model;
}

// Whether the config's held inputs only say what follows from the file. Then a sequence has to
// remember its steps, and otherwise each call of the file is a step of its own.
bool AgreesWithHeld(const onnx::causal::StepFile& step, const v1::ModelConfig& config) {
  return std::ranges::all_of(config.held(), [&](const v1::HeldConfig& held) {
    return step.uses_time && held.shape().empty() &&
           (std::ranges::contains(step.config.held(), held.input(), &v1::HeldConfig::input) ||
            std::ranges::contains(step.config.state(), held.input(), &v1::StateConfig::input));
  });
}

// The model of one step of `whole`, which is a graph with no state. It reads the file again, so
// that no further copy is held while `whole` is built.
Result<Model> BuildSteps(const Model& whole, std::string_view bytes,
                         const std::filesystem::path& folder, const v1::ModelConfig& config,
                         const LoadLimits& limits) {
  if (!std::holds_alternative<GraphSource>(whole.computation))
    return Invalid("it is not proven to be causal, since {}", whole.engine_reason);
  const auto is_open = [](const Port& input) {
    return std::ranges::contains(input.shape, kAnySize);
  };
  if (std::ranges::none_of(whole.signature.inputs, is_open))
    return Fail(Code::kNotFound, "its inputs have fixed sizes; export it with its steps open");
  RONDO_ASSIGN(onnx::Model file,
               onnx::Parse(bytes, {folder, limits.file_bytes - std::ssize(bytes)}));
  RONDO_TRY(Normalize(file, config));
  RONDO_ASSIGN(onnx::causal::StepFile step,
               onnx::causal::MakeStepFile(std::move(file), limits.memory_bytes));
  if (!AgreesWithHeld(step, config)) return Invalid("its config holds other inputs");
  step.config.set_precision(config.precision());
  onnx::Graph declared;
  *declared.mutable_input() = step.file.graph().input();
  *declared.mutable_output() = step.file.graph().output();
  RONDO_ASSIGN(Model model, onnx::BuildGraphModel(std::move(step.file), declared, step.config,
                                                  whole.identity.hash, limits));
  if (!model.engine_reason.empty()) return Invalid("as for its step, {}", model.engine_reason);
  model.from_onnx = true;
  model.batch_first = config.has_batch_first() ? config.batch_first() : step.batch_first;
  model.engine_reason = whole.engine_reason;
  model.notes = whole.notes;
  return model;
}

// A causal file gets a model for sequences, beside the one that it has as it is.
Result<Model> BuildWithSteps(std::string_view bytes, const std::filesystem::path& folder,
                             const v1::ModelConfig& config, const LoadLimits& limits) {
  RONDO_ASSIGN(Model whole, Build(bytes, folder, config, limits));
  if (whole.is_stack() || !config.state().empty() || config.overlap() > 0 || config.frame() > 0)
    return whole;
  Result<Model> steps = Metered([&] { return BuildSteps(whole, bytes, folder, config, limits); });
  if (steps) {
    steps->stateless = std::make_shared<const Model>(std::move(whole));
    return steps;
  }
  if (config.held().empty()) whole.no_streams_reason = steps.error().message;
  whole.mixes_steps = steps.error().code != Code::kNotFound;
  return whole;
}

}  // namespace

Result<Model> BuildOnnxModel(std::string_view bytes, const std::filesystem::path& folder,
                             std::string_view json, const LoadLimits& limits) {
  RONDO_ASSIGN(v1::ModelConfig stored, ParseConfig(json));
  const std::optional<onnx::WellKnown> known = onnx::WellKnown::Find(bytes);
  if (!known) return BuildWithSteps(bytes, folder, stored, limits);
  const std::optional<v1::ModelConfig> completed = known->Complete(stored);
  const v1::ModelConfig config = completed.value_or(stored);
  RONDO_ASSIGN(Model model, Build(bytes, folder, config, limits));
  model.signature.trained = known->WidthsUnder(config);
  known->DescribeAudio(config, model.signature);
  if (!completed) return model;
  stored.clear_frame();
  RONDO_ASSIGN(Model stateless, Build(bytes, folder, stored, limits));
  model.stateless = std::make_shared<const Model>(std::move(stateless));
  model.notes.push_back(
      Format("the file is {}, so a call that does not bring the state has the config {}",
             known->title(), ConfigText(config)));
  return model;
}

}  // namespace rondo
