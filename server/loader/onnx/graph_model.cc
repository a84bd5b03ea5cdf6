#include "server/loader/onnx/graph_model.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <set>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/gradients.h"
#include "server/loader/onnx/graph_source.h"
#include "server/loader/onnx/signature.h"
#include "server/loader/onnx/state_guess.h"
#include "server/model/fallback/process.h"

namespace rondo::onnx {
namespace {

// ONNX Runtime loads such a node, and then fails every call.
Status RefuseRecurrenceInF64(Model& file) {
  const int32_t f64 = NumberOf(DType::kF64);
  std::set<std::string> wide;
  return ForEach<Graph>(file, [&](const Graph& graph) -> Status {
    for (const Tensor& tensor : graph.initializer()) {
      if (tensor.data_type() == f64) wide.insert(tensor.name());
    }
    for (const Value& input : graph.input()) {
      if (input.type().tensor_type().elem_type() == f64) wide.insert(input.name());
    }
    const auto is_wide = [&](const std::string& name) { return wide.contains(name); };
    for (const Node& node : graph.node()) {
      if (IsRecurrent(node) && std::ranges::any_of(node.input(), is_wide))
        return Invalid("ONNX Runtime has no {} in f64", node.op_type());
      const Attribute* value = FindAttribute(node, "value");
      const bool follows =
          !node.input().empty() && is_wide(node.input(0)) && node.op_type() != "Shape";
      if (node.op_type() == "Cast"
              ? IntegerAttribute(node, "to", 0) == f64
              : follows || (value != nullptr && value->t().data_type() == f64)) {
        wide.insert(node.output().begin(), node.output().end());
      }
    }
    return {};
  });
}

class GraphModelBuilder {
 public:
  GraphModelBuilder(Model file, const Graph& declared, const v1::ModelConfig& config,
                    const LoadLimits& limits)
      : file_(std::move(file)), declared_(declared), config_(config), limits_(limits) {}

  Result<rondo::Model> Build(std::string hash) {
    RONDO_ASSIGN(const DType precision, PrecisionOf(config_));
    RONDO_ASSIGN(signature_, ReadSignature(file_, config_));
    Result<TriedSource> tried = OpenGraphSource(file_, signature_, limits_);
    RONDO_ASSIGN(rondo::Model model, tried ? OnEngine(*std::move(tried), std::move(hash))
                                           : OnFallback(tried.error(), precision, std::move(hash)));
    model.precision = precision;
    if (std::string note = SuggestState(file_.graph(), model.signature, config_); !note.empty())
      model.notes.push_back(std::move(note));
    return model;
  }

 private:
  fallback::Process::Options ProcessOptions() const {
    return {limits_.memory_bytes, limits_.threads};
  }

  Result<std::shared_ptr<fallback::Process>> StartProcess() const {
    return fallback::Process::Start(FileForProcess(), ProcessOptions());
  }

  std::string FileForProcess() const {
    Model file = file_;
    file.clear_training_info();
    // As inputs with a default, these are not folded: ONNX Runtime 1.24 fails on an If that it
    // folds.
    for (const Value& input : declared_.input()) {
      if (config_.constants().contains(input.name())) *file.mutable_graph()->add_input() = input;
    }
    return file.SerializeAsString();
  }

  // The engine knows shapes only at given sizes. Where some are open, ONNX Runtime infers which
  // sizes of the outputs are so too, and a model is listed alike wherever it runs.
  Result<std::vector<Shape>> InferOutputShapes(std::vector<Shape> tried) const {
    const auto is_open = [](const Value& input) {
      return std::ranges::contains(PortOf(input).value_or(Port()).shape, kAnySize);
    };
    if (std::ranges::none_of(file_.graph().input(), is_open)) return tried;
    const auto process = StartProcess();
    if (process) return (*process)->output_shapes();
    // A passing shortage must not decide how the model is listed.
    const int64_t needed =
        fallback::Process::BytesToLoad(static_cast<int64_t>(file_.ByteSizeLong()));
    if (IsOutOfHostMemory(process.error()) && needed < HostMemory::limit() / 4)
      return std::unexpected(process.error());
    for (Shape& shape : tried) std::ranges::fill(shape, kAnySize);
    return tried;
  }

  Result<rondo::Model> OnEngine(TriedSource tried, std::string hash) {
    RONDO_ASSIGN(const std::vector<Shape> inferred, InferOutputShapes(tried.output_shapes));
    RONDO_TRY(SetOutputs(declared_, inferred, config_, signature_));
    if (signature_.frame > 0) {  // Every step then has the shapes that were tried.
      const auto shown = tried.output_shapes | std::views::take(signature_.outputs.size());
      signature_.output_size =
          std::ranges::fold_left(shown | std::views::transform(Elements), int64_t{0}, std::plus());
    }
    // Its program starts with the first call that needs it.
    tried.source.fallback.run =
        std::bind_front(&fallback::Process::Run,
                        std::make_shared<fallback::Process>(FileForProcess(), ProcessOptions()));
    rondo::Model model = rondo::Model::Of(signature_, std::move(tried.source), std::move(hash));
    model.work = tried.work;
    RONDO_TRY(AddGradients(file_, declared_, *tried.importer, signature_, config_, limits_, model));
    return model;
  }

  Result<rondo::Model> OnFallback(const Error& fault, DType precision, std::string hash) {
    const std::string reason = "the engine cannot take it: " + fault.message;
    if (precision != DType::kF32) {
      return Invalid("the config has a precision, which ONNX Runtime does not take, and {}",
                     reason);
    }
    const auto process = RefuseRecurrenceInF64(file_).and_then([&] { return StartProcess(); });
    if (!process) return Fail(process.error().code, "{}; and {}", process.error().message, reason);
    RONDO_TRY(SetOutputs(declared_, (*process)->output_shapes(), config_, signature_));
    rondo::Model model = rondo::Model::Of(
        signature_, Fallback{std::bind_front(&fallback::Process::Run, *process)}, std::move(hash));
    model.engine_reason = reason;
    return model;
  }

  Model file_;
  const Graph& declared_;
  const v1::ModelConfig& config_;
  const LoadLimits& limits_;
  Signature signature_;
};

}  // namespace

Result<rondo::Model> BuildGraphModel(Model file, const Graph& declared,
                                     const v1::ModelConfig& config, std::string hash,
                                     const LoadLimits& limits) {
  return GraphModelBuilder(std::move(file), declared, config, limits).Build(std::move(hash));
}

}  // namespace rondo::onnx
