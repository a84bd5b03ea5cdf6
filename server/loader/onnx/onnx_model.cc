#include "server/loader/onnx/onnx_model.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "server/loader/config.h"
#include "server/loader/model_hash.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/graph_model.h"
#include "server/loader/onnx/rewrite.h"
#include "server/loader/onnx/stack/recogniser.h"

namespace rondo {
namespace {

constexpr std::string_view kUseSafetensors = "save the module's state_dict as safetensors instead";

// All that decides what a sequence of the graph computes.
std::string HashOfGraph(std::string_view bytes, onnx::Model& file, const v1::ModelConfig& config) {
  std::string settings = Format("overlap {}\n", config.overlap());
  for (const v1::StateConfig& pair : config.state())
    settings += Format("state {} {}\n", pair.input(), pair.output());
  for (const auto& [name, value] :
       std::map<std::string, double>(config.constants().begin(), config.constants().end())) {
    settings += Format("constant {} {}\n", name, value);
  }
  std::vector<std::string_view> parts = {settings, bytes};
  std::ignore = onnx::ForEach<onnx::Tensor>(file, [&](const onnx::Tensor& tensor) {
    parts.push_back(tensor.raw_data());  // Which may have come from another file.
    return Status();
  });
  return HashOfParts(parts);
}

Result<Model> Choose(onnx::Model file, const onnx::Graph& declared, const v1::ModelConfig& config) {
  Result<Model> native = config.graph()         ? Invalid("its config asks for the graph")
                         : config.overlap() > 0 ? Invalid("its config has an overlap")
                                                : onnx::RecogniseStack(file, config);
  if (native) {
    native->engine_reason = "its nodes are proven to be a bare stack";
    return native;
  }
  RONDO_ASSIGN(Model model, onnx::BuildGraphModel(std::move(file), declared, config));
  model.engine_reason = native.error().message;
  if (config.precision().empty() || config.precision() == "f32") return model;
  return Invalid("the config's precision is for a native model, and this is a graph: {}",
                 model.engine_reason);
}

}  // namespace

Result<Model> BuildOnnxModel(std::string_view bytes, const onnx::ExternalData& external,
                             std::string_view json) {
  RONDO_ASSIGN(const v1::ModelConfig config, ParseConfig(json));
  if (!config.before().empty() || !config.after().empty() || config.has_recurrent() ||
      !config.ignore().empty()) {
    return Invalid(
        R"(an ONNX file has its own layers, so its config takes no "before", "recurrent", "after" or "ignore")");
  }
  RONDO_ASSIGN(onnx::Model file, onnx::Parse(bytes, external));
  const std::string hash = HashOfGraph(bytes, file, config);
  onnx::Graph declared;
  *declared.mutable_input() = file.graph().input();
  *declared.mutable_output() = file.graph().output();
  RONDO_TRY(onnx::FixConstants(file, config));
  onnx::RemoveBatchFirstLayouts(file);
  onnx::ForgetInnerShapes(file);

  const bool from_pytorch = file.producer_name() == "pytorch";
  const auto resets_before = [](const onnx::Node& node) {
    return node.op_type() == "GRU" && onnx::IntegerAttribute(node, "linear_before_reset", 0) == 0;
  };
  const bool suspect = from_pytorch && std::ranges::any_of(file.graph().node(), resets_before);
  Result<Model> model = Choose(std::move(file), declared, config);
  if (!model) {
    if (from_pytorch && model.error().message.starts_with("ONNX Runtime")) {
      model.error().message += Format("; {}", kUseSafetensors);
    }
    return model;
  }
  if (model->graph) model->hash = hash;
  model->from_onnx = true;
  model->expects_sequences =
      config.expects_sequences() || !config.state().empty() || config.overlap() > 0;
  if (suspect) {
    model->notes.push_back(Format(
        "its GRU has linear_before_reset=0 and is served so, but PyTorch's GRU computes with 1, so "
        "the exporter is likely at fault; {}",
        kUseSafetensors));
  }
  return model;
}

}  // namespace rondo
