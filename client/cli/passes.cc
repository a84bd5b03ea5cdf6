#include <print>
#include <utility>

#include "base/format.h"
#include "client/cli/commands.h"
#include "client/cli/tensor_files.h"

namespace rondo::cli {
namespace {

std::string Describe(const v1::Execution& execution) {
  return Format("{:.3f} ms on {} by {}", execution.compute_seconds() * 1e3, execution.device(),
                execution.kernel());
}

// The file has the graph's own inputs, or an x for its only one.
Status Infer(const Client& client, const FileCall& call, const v1::ModelInfo& model,
             NamedTensors in) {
  if (call.batch_first || call.time_first) {
    return Invalid("these inputs have the ONNX file's own layouts, so leave {} out",
                   call.batch_first ? "--batch-first" : "--time-first");
  }
  NameOnlyInput(model, in);
  RONDO_ASSIGN(const NamedTensors out, client.Infer(call.model, in));
  return WriteOutputs(call, out, "under the graph's own names");
}

}  // namespace

Status Forward(const Client& client, const FileCall& call) {
  RONDO_ASSIGN(NamedTensors in, ReadTensors(call));
  const Status native = CheckNativeNames(call, in);
  const Result<v1::ModelInfo> model = client.FindModel(call.model);
  if (model) RONDO_TRY(CheckTypeOfX(*model, in));
  if (model && model->format() == "onnx" &&
      (!native || (model->engine() == "graph" && !model->streamable()))) {
    return Infer(client, call, *model, std::move(in));
  }
  RONDO_TRY(native);
  RONDO_TRY(model);
  RONDO_ASSIGN(ForwardReply reply, client.Forward(call.model, InputsOf(in, call)));
  NamedTensors out;
  out["y"] = std::move(reply.y);
  if (reply.hn) out["hn"] = *std::move(reply.hn);
  if (reply.cn) out["cn"] = *std::move(reply.cn);
  return WriteOutputs(call, out, Describe(reply.execution));
}

Status Backward(const Client& client, const FileCall& call) {
  RONDO_ASSIGN(const NamedTensors in, ReadInputs(call));
  const OutputGradients gradients{Find(in, "dy"), Find(in, "dhn"), Find(in, "dcn")};
  if (!gradients.dy && !gradients.dhn && !gradients.dcn) {
    std::println(stderr, "rondo: the input has no dy, dhn or dcn, so every gradient is zero");
  }
  RONDO_ASSIGN(const BackwardReply reply,
               client.Backward(call.model, InputsOf(in, call), gradients, call.gradients));
  return WriteOutputs(call, reply.gradients, Describe(reply.execution));
}

}  // namespace rondo::cli
