#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <optional>
#include <print>

#include "base/format.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/tensor_files.h"

namespace rondo::cli {
namespace {

std::string Describe(const google::protobuf::RepeatedPtrField<v1::TensorInfo>& ports) {
  return Join(ports | std::views::transform([](const v1::TensorInfo& port) {
                return Format("{} {} {}", Quoted(port.name()), port.type(),
                              ShapeText({port.shape().begin(), port.shape().end()}));
              }));
}

void PrintLayers(const v1::ModelInfo& model) {
  std::print("{} {}, {} x {}", model.precision(), model.cell(), model.layers(),
             model.hidden_size());
  if (model.projection_size() > 0) std::print(", projected to {}", model.projection_size());
  if (model.directions() == 2) std::print(", bidirectional");
  std::print("\n  x [T, B, {}]", model.input_size());
  if (model.vocabulary_size() > 0)
    std::print(" or token ids [T, B] below {}", model.vocabulary_size());
  std::println(" -> y [{}B, {}]", model.last_step() ? "" : "T, ", model.output_size());
}

void PrintGraph(const v1::ModelInfo& model) {
  const bool fallback = std::ranges::any_of(model.placements(), [](const v1::Placement& at) {
    return at.forward_kernel().starts_with("onnxruntime");
  });
  if (fallback) return std::println("a graph on the fallback, ONNX Runtime");
  std::println("a graph on Rondo's own kernels, in {}", model.precision());
}

void PrintPipeline(const v1::ModelInfo& model) {
  const v1::PipelineInfo& pipeline = model.pipeline();
  std::println("a pipeline at {} Hz, in {}, with a delay of {:.4g} ms", pipeline.sample_rate(),
               model.precision(), pipeline.delay_seconds() * 1e3);
  const auto member = [](const v1::PipelineMember& of) {
    return Format("{} version {}", of.model(), of.version());
  };
  if (!pipeline.members().empty())
    std::println("  members: {}", Join(pipeline.members() | std::views::transform(member)));
  for (const auto [output, port] : std::views::zip(pipeline.outputs(), model.outputs())) {
    const int64_t width = port.shape().empty() ? 1 : *port.shape().rbegin();
    std::println("  output {}: {}", Quoted(output.name()),
                 output.audio() ? "audio, aligned with the input"
                                : Format("{} value{} each {:.6g} ms, from {:.6g} ms", width,
                                         width == 1 ? "" : "s", output.row_seconds() * 1e3,
                                         output.start_seconds() * 1e3));
  }
}

void PrintBackward(const v1::ModelInfo& model) {
  const std::string& reason = model.no_gradients_reason();
  if (!reason.empty()) return std::println("  no backward pass: {}", reason);
  if (model.engine() != "graph") return;
  if (model.gradients().empty()) return std::println("  no backward pass");
  const int more = model.gradients_size() - 1;
  std::println("  a backward pass, which gives {}{}", Quoted(model.gradients(0)),
               more > 0 ? Format(" and {} more (--json lists them)", more) : "");
}

// `all_shares` is absent where it is the model's only version.
void PrintVersion(const v1::ModelInfo& model, std::optional<int64_t> all_shares) {
  std::print("{}  version {}, ", model.name(), model.version());
  if (model.has_pipeline()) {
    PrintPipeline(model);
  } else {
    model.engine() == "graph" ? PrintGraph(model) : PrintLayers(model);
  }
  if (all_shares && model.share() == 0) {
    std::println("  takes only the calls that name {}/{}", model.name(), model.version());
  } else if (all_shares) {
    std::println("  takes {} in {} of new work", model.share(), *all_shares);
  }
  if (model.batch_first()) std::println("  batch-first, so a call needs to state its layout");
  if (model.format() == "onnx" || (model.format() == "pipeline" && !model.has_pipeline())) {
    if (!model.engine_reason().empty()) {
      std::println("  {}: {}", model.engine() == "graph" ? "not native" : "native",
                   model.engine_reason());
    }
    std::println("  {} -> {}", Describe(model.inputs()), Describe(model.outputs()));
    if (IsCausal(model)) std::println("  causal, so it also streams step by step");
    auto states = model.states();
    google::protobuf::erase_if(states, IsDerived);
    if (!states.empty()) std::println("  state: {}", Describe(states));
    if (!model.held().empty()) std::println("  held: {}", Describe(model.held()));
    if (model.frame() > 0) std::println("  frame: {} values", model.frame());
  }
  PrintBackward(model);
  for (const v1::Placement& at : model.placements()) {
    std::println("  on {}: forward by {}{}{}", at.device(), at.forward_kernel(),
                 at.backward_kernel().empty() ? "" : ", backward by ", at.backward_kernel());
  }
  std::println("  hash {:.12}, {} live sequences", model.hash(), model.sequences());
  for (const v1::RetiredVersion& old : model.retired()) {
    std::println("  version {} (hash {:.12}) stays for {} live sequences", old.version(),
                 old.hash(), old.sequences());
  }
  for (const std::string& note : model.notes()) std::println("  {}", note);
}

void Print(const v1::ModelInfo& model) {
  if (!model.refusal().empty())
    return std::println("{}  refused: {}", model.name(), model.refusal());
  if (model.other_versions().empty()) return PrintVersion(model, std::nullopt);
  int64_t all_shares = model.share();
  for (const v1::ModelInfo& other : model.other_versions()) all_shares += other.share();
  PrintVersion(model, all_shares);
  for (const v1::ModelInfo& other : model.other_versions()) PrintVersion(other, all_shares);
}

Status PrintJson(const std::vector<v1::ModelInfo>& models) {
  v1::ListModelsResponse all;
  all.mutable_models()->Assign(models.begin(), models.end());
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.always_print_fields_with_no_presence = true;
  options.unquote_int64_if_possible = true;
  std::string json;
  const absl::Status status = google::protobuf::util::MessageToJsonString(all, &json, options);
  if (!status.ok()) return Fail(Code::kInternal, "{}", status.message());
  std::print("{}", json);
  return {};
}

}  // namespace

Status Models(const Client& client, bool json) {
  RONDO_ASSIGN(const std::vector<v1::ModelInfo> models, client.ListModels());
  if (json) return PrintJson(models);
  if (models.empty()) std::println("the server has no models");
  for (const v1::ModelInfo& model : models) Print(model);
  return {};
}

Status Reload(const Client& client) {
  RONDO_ASSIGN(const v1::ReloadResponse response, client.Reload());
  for (const v1::ModelInfo& model : response.models()) Print(model);
  if (response.problems().empty()) return {};
  return Fail(Code::kFailedPrecondition, "{}", Join(response.problems(), "\n"));
}

}  // namespace rondo::cli
