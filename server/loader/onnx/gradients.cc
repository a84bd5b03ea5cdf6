#include "server/loader/onnx/gradients.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/loader/model_hash.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/signature.h"
#include "server/loader/onnx/weights.h"
#include "server/loader/training_notes.h"
#include "server/model/differentiable.h"

namespace rondo::onnx {
namespace {

void AddInput(Graph& graph, const std::string& name, DType type) {
  Value& input = *graph.add_input();
  input.set_name(name);
  input.mutable_type()->mutable_tensor_type()->set_elem_type(NumberOf(type));
}

// Of its nodes, and of the constants that no checkpoint holds. What the config fixes, and what
// ReadSignature and other rewrites add, is left out.
std::string StructureOf(Model& file, const Differentiable& graph, const v1::ModelConfig& config) {
  std::string text;
  std::ignore = ForEach<Node>(file, [&](const Node& node) {
    if (node.output_size() > 0 && node.output(0).starts_with("rondo/")) return Status();
    text += Format("{} {} {}", node.op_type(), Join(node.input()), Join(node.output()));
    for (const Attribute& attribute : node.attribute()) {
      text += Format(" {}={} {} {} {}", attribute.name(), attribute.i(), attribute.f(),
                     attribute.s(), Join(attribute.strings()));
      for (const int64_t number : attribute.ints()) text += Format(" {}", number);
      for (const float number : attribute.floats()) text += Format(" {}", number);
    }
    text += '\n';
    return Status();
  });
  ForEachConstant(file, [&](const std::string& name, const Tensor& tensor) {
    if (graph.weights.contains(name) || config.constants().contains(name) ||
        name.starts_with("rondo/"))
      return;
    const std::string bytes = tensor.SerializeAsString();
    text += HashOfParts(std::array<std::string_view, 2>{name, bytes});
  });
  constexpr size_t kDigits = 16;
  return HashOfParts(std::array{std::string_view(text)}).substr(0, kDigits);
}

std::set<std::string> FindProbabilities(const Graph& graph) {
  constexpr std::string_view kMoves[] = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze",
                                         "Gather",   "Slice",   "Flatten", "Cast"};
  std::set<std::string> found;
  for (const Node& node : graph.node()) {
    if (node.input_size() == 0 || node.output_size() == 0) continue;
    if (node.op_type() == "Softmax" ||
        (std::ranges::contains(kMoves, node.op_type()) && found.contains(node.input(0))))
      found.insert(node.output(0));
  }
  return found;
}

// A file without its weights, which is opened for evaluation or for training on first use.
class Opener {
 public:
  Opener(Model file, const Graph& declared, std::vector<Shape> weights, int64_t memory_bytes)
      : file_(std::move(file)), weights_(std::move(weights)), memory_bytes_(memory_bytes) {
    for (const Value& output : declared.output()) outputs_.push_back(output.name());
  }

  Result<graph::Graph> Import(std::span<const Shape> inputs, bool training) {
    std::unique_lock lock(mutex_);
    std::shared_ptr<const Importer>& importer = importers_[training ? 1 : 0];
    if (!importer) {
      RONDO_ASSIGN(Model file, training ? InTraining() : file_);
      RONDO_ASSIGN(importer,
                   Importer::Open(std::move(file), memory_bytes_, /*for_gradients=*/true));
    }
    lock.unlock();
    std::vector<Shape> all(inputs.begin(), inputs.end());
    all.insert(all.end(), weights_.begin(), weights_.end());
    all.emplace_back();
    return importer->Import(all);
  }

 private:
  // With the nodes of its algorithm in place of its own.
  Result<Model> InTraining() const {
    Training training;
    Model file = file_;
    Graph& graph = *file.mutable_graph();
    if (!training.ParseFromString(file.training_info(0)) ||
        training.algorithm().output_size() < std::ssize(outputs_))
      return Invalid("its training_info has no graph with its outputs; save the module again");
    file.clear_training_info();
    google::protobuf::erase_if(*graph.mutable_node(), [](const Node& node) {
      return node.output_size() == 0 || !node.output(0).starts_with("rondo/next_state/");
    });
    graph.mutable_node()->MergeFrom(training.algorithm().node());
    for (const auto& [name, own] : std::views::zip(outputs_, training.algorithm().output())) {
      if (std::ranges::contains(graph.input(), name, &Value::name) || name == own.name()) continue;
      Node& node = *graph.add_node();
      node.set_op_type("Identity");
      node.add_input(own.name());
      node.add_output(name);
    }
    for (const Tensor::Entry& update : training.update_binding())
      graph.add_output()->set_name(update.value());
    RONDO_TRY(ForEach<Tensor>(file, [](const Tensor& tensor) {
      return tensor.data_location() == 0 ? Status()
                                         : Invalid("its training_info has external data");
    }));
    return Parse(file.SerializeAsString(), {});  // Which checks the tensors.
  }

  const Model file_;
  std::vector<std::string> outputs_;
  const std::vector<Shape> weights_;
  const int64_t memory_bytes_;
  std::mutex mutex_;  // Guards the one below.
  std::array<std::shared_ptr<const Importer>, 2> importers_;
};

Status ReadTraining(const Model& file, Differentiable& graph) {
  Training training;
  graph.trains_otherwise = file.training_info_size() > 0;
  if (graph.trains_otherwise && !training.ParseFromString(file.training_info(0)))
    return Invalid("its training_info does not parse; save the module again");
  for (const Tensor::Entry& update : training.update_binding()) {
    if (!graph.weights.contains(update.key()))
      return Invalid("its training_info updates {}, which is no initializer of floats",
                     Quoted(update.key()));
    graph.updated.push_back(update.key());
  }
  return {};
}

// The same for all tensors that have those values, in any order.
std::pair<size_t, uint64_t> FingerprintOf(std::span<const float> values) {
  uint64_t sum = 0;
  for (const float value : values) {
    const uint64_t bits = std::bit_cast<uint32_t>(value);
    sum += bits * bits;
  }
  return {values.size(), sum};
}

// A stack has a copy of a weight for each layer that reads it, and training would part them. An
// exporter also merges constants that are merely all zeros or all ones.
void RefuseSharedWeights(rondo::Model& model) {
  std::map<std::pair<size_t, uint64_t>, int64_t> copies;
  for (const auto& [name, weight] : model.stack().Parameters()) {
    const std::vector<float> values = weight.view().ToFloats();
    if (std::ranges::adjacent_find(values, std::not_equal_to()) != values.end())
      ++copies[FingerprintOf(values)];
  }
  std::map<std::pair<size_t, uint64_t>, std::vector<std::string>> sources;
  for (const auto& [name, weight] : model.differentiable->weights)
    sources[FingerprintOf(*weight.values)].push_back(name);
  for (const auto& [fingerprint, names] : sources) {
    if (copies[fingerprint] <= std::ssize(names)) continue;
    model.training.refusal =
        Format("several layers share the weight {}; set graph to true in its config", names[0]);
  }
}

}  // namespace

Status AddGradients(Model file, const Graph& declared, const Importer& importer,
                    const Signature& signature, const v1::ModelConfig& config,
                    const LoadLimits& limits, rondo::Model& model) {
  Metadata metadata;
  for (const Tensor::Entry& entry : file.metadata_props()) metadata[entry.key()] = entry.value();
  RONDO_TRY(ReadTrainingNotes(metadata, model));
  auto graph = std::make_shared<Differentiable>();
  graph->signature = signature;
  graph->probabilities = FindProbabilities(file.graph());
  std::map<std::string, Importer::Literal> literals = importer.FloatLiterals();
  const std::set<std::string> candidates = FindWeights(file);
  std::erase_if(literals, [&](const auto& literal) {
    return !candidates.contains(literal.first) || config.constants().contains(literal.first) ||
           (literal.second.sets_shape && !IsSavedModule(file));
  });
  std::set<std::string> variable;
  for (const auto& [name, literal] : literals) {
    graph->weights[name] = {literal.shape, {literal.values, &literal.values->floats}};
    if (!literal.sets_shape) variable.insert(name);
  }
  graph->structure = StructureOf(file, *graph, config);
  RemoveConstants(file, variable);
  std::vector<Shape> shapes;
  for (const auto& [name, literal] : literals) {
    shapes.push_back(literal.shape);
    // One that a shape follows from stays a constant, and nothing reads its input.
    AddInput(*file.mutable_graph(), literal.sets_shape ? "rondo/unread/" + name : name,
             literal.type);
  }
  AddInput(*file.mutable_graph(), "rondo/key", DType::kF32);
  RONDO_TRY(ReadTraining(file, *graph));
  // A copy has none of the memory that the weights took.
  graph->import = std::bind_front(
      &Opener::Import,
      std::make_shared<Opener>(file, declared, std::move(shapes), limits.memory_bytes));
  model.differentiable = std::move(graph);
  return {};
}

Status AddGradientsToStack(Model file, const v1::ModelConfig& config, const LoadLimits& limits,
                           rondo::Model& model) {
  const Result<Signature> signature = ReadSignature(file, config);
  if (!signature) return {};
  const auto importer = Importer::Open(file, limits.memory_bytes);
  if (!importer) return {};
  RONDO_TRY(AddGradients(std::move(file), {}, **importer, *signature, config, limits, model));
  auto graph = std::make_shared<Differentiable>(*model.differentiable);
  graph->import_forward = std::bind_front(&Importer::Import, *importer);
  model.differentiable = std::move(graph);
  RefuseSharedWeights(model);
  return {};
}

}  // namespace rondo::onnx
