#include "server/loader/native_model.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/config_guess.h"
#include "server/loader/model_hash.h"
#include "server/loader/stack_reader.h"
#include "server/loader/training_notes.h"

namespace rondo {
namespace {

using v1::LayerConfig;

// On each side of the stack. Each has its own copy of any weights.
constexpr int kMaxLayers = 64;

Result<bool> IsBatchFirst(const v1::ModelConfig& config, const Metadata& metadata) {
  if (config.has_batch_first()) return config.batch_first();
  const auto layout = metadata.find(kLayoutKey);
  if (layout == metadata.end() || layout->second == "time_first") return false;
  if (layout->second == kBatchFirstLayout) return true;
  return Invalid(R"(the file's "{}" is {}; it needs to be "batch_first" or "time_first")",
                 kLayoutKey, Quoted(layout->second));
}

Result<Activation> ParseActivation(const std::string& name) {
  const std::map<std::string_view, Activation> known = {{"relu", Activation::kRelu},
                                                        {"tanh", Activation::kTanh},
                                                        {"sigmoid", Activation::kSigmoid},
                                                        {"softmax", Activation::kSoftmax},
                                                        {"log_softmax", Activation::kLogSoftmax}};
  if (known.contains(name)) return known.at(name);
  return Invalid("the config has the activation {}; there are {}", Quoted(name),
                 Join(known | std::views::keys));
}

// A module's weight, of which one side is known: its rows or its columns. The other is zero.
Result<Parameter> TakeWeight(StateDict& dict, const std::string& module, Extent known) {
  const std::string name = StateDict::Child(module, "weight");
  RONDO_ASSIGN(const Extent extent, dict.ExtentOf(name));
  if (known.rows > 0) {
    return dict.Take(name, {known.rows, extent.columns}, "a row for each input of the next layer");
  }
  return dict.Take(name, {extent.rows, known.columns},
                   "a column for each value that it passes on or takes");
}

Result<Operation> ReadOperation(StateDict& dict, const LayerConfig& layer, Extent known) {
  if (layer.has_padding_id() && !layer.has_embedding()) {
    return Invalid(R"(the config has a "paddingId" in a layer that is no "embedding")");
  }
  if (layer.has_activation()) return ParseActivation(layer.activation());
  if (!layer.has_linear()) {
    return Invalid(R"(the config has a layer that is empty or out of place; an "embedding" comes )"
                   R"(first in "before", and "lastStep": true once in "after")");
  }
  Linear linear;
  RONDO_ASSIGN(linear.weight, TakeWeight(dict, layer.linear(), known));
  if (const std::string bias = StateDict::Child(layer.linear(), "bias"); dict.FindShape(bias)) {
    RONDO_ASSIGN(linear.bias, dict.Take(bias, {linear.weight.extent.rows}, "one for each output"));
  }
  return linear;
}

Status ReadEmbedding(StateDict& dict, const LayerConfig& layer, BareStack& model) {
  RONDO_ASSIGN(model.embedding, TakeWeight(dict, layer.embedding(), {0, model.input_size()}));
  if (!layer.has_padding_id()) return {};
  if (const int64_t ids = model.embedding->extent.rows; layer.padding_id() >= ids) {
    return Invalid(R"(the config's "paddingId" is {}; the embedding has {} ids)",
                   layer.padding_id(), ids);
  }
  model.padding_id = layer.padding_id();
  return {};
}

// Both read outwards from the stack, whose widths are known.
Status ReadBefore(StateDict& dict, const v1::ModelConfig& config, BareStack& model) {
  for (int index = config.before_size() - 1; index >= 0; --index) {
    const LayerConfig& layer = config.before(index);
    if (index == 0 && layer.has_embedding()) {
      RONDO_TRY(ReadEmbedding(dict, layer, model));
    } else {
      RONDO_ASSIGN(Operation operation, ReadOperation(dict, layer, {model.input_size(), 0}));
      model.before.insert(model.before.begin(), std::move(operation));
    }
  }
  return {};
}

Status ReadAfter(StateDict& dict, const v1::ModelConfig& config, BareStack& model) {
  for (const LayerConfig& layer : config.after()) {
    if (layer.last_step() && !model.last_step() && !layer.has_padding_id()) {
      model.after.emplace_back(LastStep());
    } else {
      RONDO_ASSIGN(Operation operation, ReadOperation(dict, layer, {0, model.output_size()}));
      model.after.push_back(std::move(operation));
    }
  }
  return {};
}

// A quantised weight means nothing without its scale, which a guess would tell the user to ignore.
Status RefuseScales(const StateDict& dict) {
  for (const std::string_view name : dict.unused()) {
    for (const std::string_view ending : {"_scale", "_scale_inv"}) {
      const std::string_view weight = name.substr(0, name.rfind(ending));
      if (name.ends_with(ending) && dict.FindShape(weight) != nullptr) {
        return Invalid("tensor {} has the scale {}; save the weight with its scale applied",
                       Quoted(weight), Quoted(name));
      }
    }
  }
  return {};
}

}  // namespace

Result<Model> BuildModel(NamedTensors tensors, std::string_view json, const Metadata& metadata) {
  RONDO_ASSIGN(const v1::ModelConfig config, ParseConfig(json));
  if (!config.state().empty() || !config.constants().empty() || config.batch_axis() > 0 ||
      config.overlap() > 0 || config.graph() || !config.held().empty() || config.frame() > 0) {
    return Invalid(
        R"(the config's "state", "held", "constants", "batchAxis", "overlap", "frame" and "graph" are for ONNX files)");
  }
  std::map<std::string, std::string> ties = metadata;
  std::erase_if(ties, [&](const auto& tie) { return !tensors.contains(tie.second); });
  RONDO_ASSIGN(BareStack stack, BuildStack(std::move(tensors), config, metadata));
  Model model = ModelOfStack(std::move(stack), config);
  model.training.ties = std::move(ties);
  RONDO_TRY(ReadTrainingNotes(metadata, model));
  RONDO_ASSIGN(model.batch_first, IsBatchFirst(config, metadata));
  return model;
}

Model ModelOfStack(BareStack stack, const v1::ModelConfig& config) {
  std::string hash = HashOf(stack);
  Model model = Model::Of(std::move(stack), std::move(hash));
  model.expects_sequences = config.expects_sequences();
  return model;
}

Result<BareStack> BuildStack(NamedTensors tensors, const v1::ModelConfig& config,
                             const Metadata& metadata) {
  if (const int layers = std::max(config.before_size(), config.after_size()); layers > kMaxLayers) {
    return Invalid("it has {} layers on one side of its stack; the limit is {}", layers,
                   kMaxLayers);
  }
  RONDO_ASSIGN(StateDict dict, StateDict::Create(std::move(tensors), metadata));
  RONDO_ASSIGN(const DType precision, PrecisionOf(config));
  for (const std::string& name : config.ignore()) {
    if (!dict.Ignore(name))
      return Invalid("the config ignores {}, which the file lacks", Quoted(name));
  }
  RONDO_TRY(RefuseScales(dict));
  BareStack model;
  model.spec.precision = precision;
  RONDO_TRY(ReadStack(dict, config.recurrent(), model));
  RONDO_TRY(ReadBefore(dict, config, model));
  RONDO_TRY(ReadAfter(dict, config, model));

  std::vector<std::string> open;
  if (Gates(model.spec.cell) == 1 && config.recurrent().activation().empty()) {
    open.emplace_back("this plain RNN's activation (tanh, relu or sigmoid)");
  }
  if (!dict.unused().empty()) {
    open.push_back("the place of " + Abridged(dict.unused() | std::views::transform(Quoted)));
  }
  if (open.empty()) return model;
  return Invalid(
      "the weights do not settle {}; adjust this guess, which has no activations between "
      "layers, and save it as the config: {}",
      Join(open, ", or "), SuggestConfig(config, model, dict));
}

}  // namespace rondo
