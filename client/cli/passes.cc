// Forward and backward, by the native names or by a model's own.
#include <algorithm>
#include <array>
#include <print>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/input_files.h"
#include "client/cli/output_files.h"
#include "client/cli/tensor_files.h"

namespace rondo::cli {
namespace {

struct InputFile {
  Result<v1::ModelInfo> model;
  NamedTensors tensors;
  NamedTensors gradients;   // Its "grad." tensors, by the outputs' names.
  Status native;            // Whether `tensors` have the native names.
  bool has_layout = false;  // Whether the command states one.

  bool is_onnx() const {
    return model && (model->format() == "onnx" || model->format() == "pipeline");
  }
  bool has_onnx_names() const {
    if (!is_onnx()) return false;
    if (model->has_pipeline()) return true;
    // A causal file's x is its own input, unless a layout says that it has rows of steps.
    const bool takes_x = model->streamable() && (has_layout || !IsCausal(*model));
    return !native || !gradients.empty() || (model->engine() == "graph" && !takes_x);
  }
};

Result<InputFile> InputFileOf(const FileCall& call, Result<v1::ModelInfo> model,
                              NamedTensors tensors) {
  InputFile file{.model = std::move(model),
                 .tensors = std::move(tensors),
                 .has_layout = call.batch_first || call.time_first};
  file.gradients = TakeGradients(file.model, file.tensors);
  file.native = CheckNativeNames(call, file.tensors);
  if (file.model && !file.model->has_pipeline()) RONDO_TRY(CheckTypeOfX(*file.model, file.tensors));
  return file;
}

std::string Describe(const v1::Execution& execution) {
  return Format("{:.3f} ms on {} by {}", execution.compute_seconds() * 1e3, execution.device(),
                execution.kernel());
}

NamedViews ViewsOf(const NamedTensors& tensors) {
  NamedViews views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

Status CheckNoLayout(const FileCall& call) {
  if (!call.batch_first && !call.time_first) return {};
  return Invalid("these inputs have the ONNX file's own layouts, so leave {} out",
                 call.batch_first ? "--batch-first" : "--time-first");
}

// That a file which goes by the model's own names has no dy, dhn or dcn.
Status CheckOneForm(const FileCall& call, const InputFile& file) {
  for (const char* name : {"dy", "dhn", "dcn"}) {
    if (!file.tensors.contains(name) || HasInput(*file.model, name)) continue;
    const std::string path = JsonString(call.input.native());
    if (!file.gradients.empty()) {
      return Invalid("{} has both {} and {}; give dy, dhn and dcn, or only grad.<output>", path,
                     name, Quoted("grad." + file.gradients.begin()->first));
    }
    const auto gradient = [](const v1::TensorInfo& port) { return Quoted("grad." + port.name()); };
    return Invalid(
        "{} has {}, but its inputs go by the model's own names, whose gradients are {}{}", path,
        name, Abridged(file.model->outputs() | std::views::transform(gradient)),
        file.native ? "" : Format(" (for the native names, {})", file.native.error().message));
  }
  return {};
}

Result<BackwardReply> BackwardByNativeNames(const Client& client, const FileCall& call,
                                            const NamedTensors& in) {
  const OutputGradients gradients{Find(in, "dy"), Find(in, "dhn"), Find(in, "dcn")};
  if (!gradients.dy && !gradients.dhn && !gradients.dcn) {
    std::println(stderr, "rondo: the input has no dy, dhn or dcn, so every gradient is zero");
  }
  return client.Backward(call.model, InputsOf(in, call), gradients, call.gradients);
}

// A call by names cannot state a layout, so this one goes by the native names and is renamed.
Result<BackwardReply> BackwardInLayout(const Client& client, FileCall call, InputFile& file) {
  for (auto& [output, gradient] : file.gradients) {
    if (!std::ranges::contains(file.model->outputs(), output, &v1::TensorInfo::name)) {
      return Invalid("the input has {}, but model {} has no such output", Quoted("grad." + output),
                     Quoted(call.model));
    }
    file.tensors["d" + output] = std::move(gradient);
  }
  constexpr std::array kInputs = {std::pair("grad.x", "dx"), std::pair("grad.h0", "dh0"),
                                  std::pair("grad.c0", "dc0")};
  for (const auto& [own, native] : kInputs) std::ranges::replace(call.gradients, own, native);
  RONDO_ASSIGN(BackwardReply reply, BackwardByNativeNames(client, call, file.tensors));
  for (const auto& [own, native] : kInputs) {
    if (auto found = reply.gradients.extract(native))
      reply.gradients[own] = std::move(found.mapped());
  }
  if (!IsFloat(file.tensors.at("x").type)) reply.gradients.erase("grad.x");
  return reply;
}

Result<BackwardReply> BackwardByOwnNames(const Client& client, const FileCall& call,
                                         InputFile& file) {
  RONDO_TRY(file.model);
  RONDO_TRY(CheckOneForm(call, file));
  if (file.is_onnx()) {
    RONDO_TRY(CheckNoLayout(call));
    NameOnlyInput(*file.model, file.tensors);
  } else {
    RONDO_TRY(file.native);
    if (call.batch_first || file.model->batch_first()) return BackwardInLayout(client, call, file);
  }
  if (file.gradients.empty()) {
    std::println(stderr, "rondo: the input has no grad.<output>, so every gradient is zero");
  }
  return client.Backward(call.model, ViewsOf(file.tensors), ViewsOf(file.gradients),
                         call.gradients);
}

Status ForwardTensors(const Client& client, const FileCall& call, InputFile& file) {
  if (file.has_onnx_names()) {
    RONDO_TRY(CheckNoLayout(call));
    NameOnlyInput(*file.model, file.tensors);
    RONDO_ASSIGN(const NamedTensors out, client.Infer(call.model, file.tensors));
    return WriteOutputs(call, out, "under the graph's own names");
  }
  RONDO_TRY(file.native);
  RONDO_TRY(file.model);
  RONDO_ASSIGN(ForwardReply reply, client.Forward(call.model, InputsOf(file.tensors, call)));
  NamedTensors out;
  out["y"] = std::move(reply.y);
  if (reply.hn) out["hn"] = *std::move(reply.hn);
  if (reply.cn) out["cn"] = *std::move(reply.cn);
  return WriteOutputs(call, out, Describe(reply.execution));
}

}  // namespace

Status Forward(const Client& client, const FileCall& call) {
  RONDO_ASSIGN(Input input, ReadInput(client, call));
  if (auto* sound = std::get_if<Sound>(&input.values))
    return ForwardSound(client, input.call, *input.model, *sound);
  RONDO_ASSIGN(InputFile file, InputFileOf(input.call, std::move(input.model),
                                           std::get<NamedTensors>(std::move(input.values))));
  return ForwardTensors(client, input.call, file);
}

Status Backward(const Client& client, const FileCall& call) {
  RONDO_TRY(CheckDistinctFiles(call, /*input_has_tensors=*/true));
  RONDO_ASSIGN(NamedTensors tensors, ReadTensors(call));
  RONDO_ASSIGN(InputFile file, InputFileOf(call, client.FindModel(call.model), std::move(tensors)));
  // Where no server answers, a second call would only wait as long again.
  if (!file.model && file.model.error().code == Code::kDeadlineExceeded) RONDO_TRY(file.model);
  const bool own_names = !file.gradients.empty() || file.has_onnx_names();
  if (!own_names) RONDO_TRY(file.native);
  RONDO_ASSIGN(const BackwardReply reply, own_names
                                              ? BackwardByOwnNames(client, call, file)
                                              : BackwardByNativeNames(client, call, file.tensors));
  return WriteOutputs(call, reply.gradients, Describe(reply.execution));
}

}  // namespace rondo::cli
