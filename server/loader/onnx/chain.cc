#include "server/loader/onnx/chain.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string_view>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/stack_importer.h"
#include "server/model/rearrange.h"

namespace rondo::onnx {
namespace {

const std::map<std::string_view, std::string>& Activations() {
  static const std::map<std::string_view, std::string> names = {{"Relu", "relu"},
                                                                {"Tanh", "tanh"},
                                                                {"Sigmoid", "sigmoid"},
                                                                {"Softmax", "softmax"},
                                                                {"LogSoftmax", "log_softmax"}};
  return names;
}

bool OnlyMoves(const Node& node) {
  static const std::set<std::string_view> kinds = {"Concat",    "Flatten",  "Gather", "Identity",
                                                   "Reshape",   "Slice",    "Split",  "Squeeze",
                                                   "Transpose", "Unsqueeze"};
  if (node.op_type() == "Dropout") return node.input_size() < 3;  // The third would turn it on.
  if (node.op_type() != "Cast") return kinds.contains(node.op_type());
  const std::optional<DType> to = TypeOf(static_cast<int32_t>(IntegerAttribute(node, "to", 0)));
  return to == DType::kF32 || (to && IsIndex(*to));
}

bool IsEmbedding(const Dataflow& flow, const Node& node) {
  return node.op_type() == "Gather" && !flow.IsLive(node, 0) &&
         IntegerAttribute(node, "axis", 0) == 0;
}

// Whether it is an operator of native models, whose inputs are live where they should be.
bool IsNative(const Dataflow& flow, const Node& node) {
  const std::string& kind = node.op_type();
  const auto live = std::views::iota(0, node.input_size()) |
                    std::views::filter([&](int index) { return flow.IsLive(node, index); }) |
                    std::ranges::to<std::set>();
  if (!IsStandard(node)) return false;
  if (IsRecurrent(node))
    return live.contains(kX) && !live.contains(kW) && !live.contains(kR) && !live.contains(kB) &&
           !live.contains(kPeepholes);
  if (kind == "Concat") return std::ssize(live) == node.input_size();
  if (kind == "Add" || IsEmbedding(flow, node)) return live.size() == 1;
  return live == std::set{0} &&
         (OnlyMoves(node) || Activations().contains(kind) || kind == "MatMul" || kind == "Gemm");
}

// Whether that axis of a value may hold the steps or the batch, which a file may have fixed.
bool MayVary(const std::string& value, int64_t axis, std::span<const Probe, 2> probes) {
  const auto size = [&](const Probe& probe) { return probe.values.at(value).shape.at(axis); };
  return size(probes[0]) != size(probes[1]) ||
         std::ranges::all_of(probes, [&](const Probe& at) { return size(at) == at.steps; });
}

// Where a file fixes its steps, the number of the last passes for the last of any sequence.
Status CheckPick(const Node& node, int64_t axis, int64_t index, std::span<const Probe, 2> probes) {
  const auto is_last = [&](const Probe& at) { return index == at.steps - 1; };
  if (index > 0 && std::ranges::all_of(probes, is_last) && MayVary(node.input(0), axis, probes)) {
    return Invalid("its {} takes step {}, which is the last at its fixed length alone",
                   node.op_type(), index);
  }
  return {};
}

Status CheckGather(const Node& node, std::span<const Probe, 2> probes) {
  const std::vector<int64_t> indices = probes[0].values.at(node.input(1)).view().ToIntegers();
  int64_t axis = IntegerAttribute(node, "axis", 0);
  if (axis < 0) axis += std::ssize(probes[0].values.at(node.input(0)).shape);
  return indices.size() == 1 ? CheckPick(node, axis, indices[0], probes) : Status();
}

// A slice may keep all of a probe's few steps, and yet cut a longer sequence.
Status CheckSlice(const Dataflow& flow, const Node& node, std::span<const Probe, 2> probes) {
  if (node.input_size() < 3) return Invalid("its Slice is of an opset before 10");
  const auto integers = [&](const Probe& probe, int index) {
    return probe.values.at(node.input(index)).view().ToIntegers();
  };
  const Shape& part = probes[0].values.at(node.output(0)).shape;
  const std::vector<int64_t> starts = integers(probes[0], 1), ends = integers(probes[0], 2);
  for (const auto [index, start] : std::views::enumerate(starts)) {
    int64_t axis =
        node.input_size() > 3 && !node.input(3).empty() ? integers(probes[0], 3).at(index) : index;
    if (axis < 0) axis += std::ssize(part);
    RONDO_TRY(CheckPick(node, axis, start, probes));
    if (!MayVary(node.input(0), axis, probes) || part.at(axis) == 1) continue;
    if (start != 0 || ends.at(index) < int64_t{1} << 30 || flow.IsSized(node.input(1)) ||
        flow.IsSized(node.input(2))) {
      return Invalid("its Slice takes a part of the steps or of the batch");
    }
  }
  return {};
}

class ChainReader {
 public:
  ChainReader(const Dataflow& flow, const Outline& outline, const Probe& probe)
      : flow_(flow), outline_(outline), probe_(probe) {}

  Status Read(const Node& node) {
    if (IsRecurrent(node)) {
      const bool between = after_ && !chain_.config.after().empty();
      after_ = true;
      bias_.clear();
      return between ? Invalid("it has other layers between its recurrent ones") : Status();
    }
    if (&node == outline_.embedding) {
      chain_.tensors["embedding.weight"] = Input(node, 0);
      chain_.config.add_before()->set_embedding("embedding");
      return {};
    }
    if (OnlyMoves(node)) return {};
    if (node.op_type() == "Add") return AddBias(Input(node, flow_.IsLive(node, 0) ? 1 : 0));
    if (after_ && chain_.head_input.empty()) chain_.head_input = node.input(0);
    const Shape& x = Input(node, 0).shape;
    if (after_ && !last_step_ && probe_.steps > 1 && !x.empty() &&
        Elements(x) == probe_.batch * x.back()) {
      AddLayer().set_last_step(last_step_ = true);
    }
    if (!Activations().contains(node.op_type())) return AddLinear(node);
    AddLayer().set_activation(Activations().at(node.op_type()));
    return {};
  }

  Chain Take() { return std::move(chain_); }

 private:
  const rondo::Tensor& Input(const Node& node, int index) const {
    return probe_.values.at(node.input(index));
  }

  v1::LayerConfig& AddLayer() {
    bias_.clear();
    return after_ ? *chain_.config.add_after() : *chain_.config.add_before();
  }

  Status AddLinear(const Node& node) {
    rondo::Tensor weight = Input(node, 1);
    const auto scales = [](const Attribute& at) { return at.has_f() && at.f() != 1; };
    if (weight.shape.size() != 2 || IntegerAttribute(node, "transA", 0) != 0 ||
        std::ranges::any_of(node.attribute(), scales)) {
      return Invalid("its {} is no plain linear layer", node.op_type());
    }
    if (IntegerAttribute(node, "transB", 0) == 0) {
      const Shape shape = weight.shape;
      weight = SwapAxes(weight.view(), 1, shape[0], shape[1]);
      weight.shape = {shape[1], shape[0]};
    }
    const std::string module = Format("linear{}", linears_++);
    AddLayer().set_linear(module);
    outputs_ = weight.shape[0];
    bias_ = module + ".bias";
    chain_.tensors[module + ".weight"] = std::move(weight);
    return node.input_size() > 2 && !node.input(2).empty() ? AddBias(Input(node, 2)) : Status();
  }

  Status AddBias(rondo::Tensor bias) {
    if (bias_.empty() || Elements(bias.shape) != outputs_)
      return Invalid("it adds what is no linear layer's bias");
    bias.shape = {outputs_};
    chain_.tensors[std::exchange(bias_, {})] = std::move(bias);
    return {};
  }

  const Dataflow& flow_;
  const Outline& outline_;
  const Probe& probe_;
  Chain chain_;
  bool after_ = false, last_step_ = false;
  int linears_ = 0;
  // Of the last layer, if that is a linear one which lacks its bias so far.
  std::string bias_;
  int64_t outputs_ = 0;
};

}  // namespace

Result<Outline> ReadOutline(const Dataflow& flow) {
  Outline outline;
  for (const Node* node : flow.live_nodes()) {
    if (!IsNative(flow, *node)) {
      return IsRecurrent(*node)
                 ? Invalid("the weights of its {} are inputs", node->op_type())
                 : Invalid("a native model has no {} like its own", Quoted(node->op_type()));
    }
    if (IsRecurrent(*node)) outline.recurrent.push_back(node);
    if (!IsEmbedding(flow, *node)) continue;
    if (std::exchange(outline.embedding, node) != nullptr)
      return Invalid("it has several embeddings");
  }
  if (outline.recurrent.empty()) return Invalid("it has no LSTM, GRU or RNN node");
  RONDO_TRY(CheckRecurrentAttributes(outline.recurrent));
  return outline;
}

Result<Chain> ReadChain(const Dataflow& flow, const Outline& outline,
                        std::span<const Probe, 2> probes) {
  ChainReader reader(flow, outline, probes[0]);
  for (const Node* node : flow.live_nodes()) {
    if (node->op_type() == "Slice") RONDO_TRY(CheckSlice(flow, *node, probes));
    if (node->op_type() == "Gather" && node != outline.embedding)
      RONDO_TRY(CheckGather(*node, probes));
    RONDO_TRY(reader.Read(*node));
  }
  Chain chain = reader.Take();
  RONDO_TRY(ImportStack(outline.recurrent, probes[0].values, chain.tensors,
                        *chain.config.mutable_recurrent()));
  for (const Node* node : outline.recurrent) {
    for (const int state : {kInitialH, kInitialC}) {
      if (!flow.IsLive(*node, state) && !IsZero(*node, state, probes[0].values))
        return Invalid("its initial state is a constant other than zero");
    }
  }
  return chain;
}

}  // namespace rondo::onnx
