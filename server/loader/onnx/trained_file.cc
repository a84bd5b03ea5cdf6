#include "server/loader/onnx/trained_file.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/onnx_model.h"
#include "server/loader/onnx/weights.h"
#include "server/loader/onnx/well_known.h"

namespace rondo::onnx {
namespace {

// Every type of float holds the integers below this.
constexpr int64_t kBase = 256;

Shape ShapeOf(const Tensor& tensor) { return {tensor.dims().begin(), tensor.dims().end()}; }

// Calls `visit` with each constant that a stack's weights may come from, and the number of its
// first element among those of them all. Gives their count.
int64_t ForEachSource(Model& file,
                      const std::function<void(const std::string&, Tensor&, int64_t)>& visit) {
  const std::set<std::string> states = FindFirstStates(file);
  int64_t count = 0;
  ForEachConstant(file, [&](const std::string& name, Tensor& tensor) {
    const bool floats = TypeOf(tensor.data_type()).transform(IsFloat).value_or(false);
    if (!floats || tensor.dims_size() == 0 || states.contains(name)) return;
    visit(name, tensor, count);
    count += Elements(ShapeOf(tensor));
  });
  return count;
}

// For each element of each of a stack's weights, the number of the file's element that it is, plus
// one. The file is read as a stack with each digit of those numbers in place of its values.
Result<std::map<std::string, std::vector<int64_t>>> FindSources(const StoredFile& stored,
                                                                Model file) {
  std::map<std::string, std::vector<int64_t>> sources;
  for (int64_t place = 1, count = 1; place <= count; place *= kBase) {
    count = ForEachSource(file, [&](const std::string& /*name*/, Tensor& tensor, int64_t first) {
      std::vector<float> digits(Elements(ShapeOf(tensor)));
      for (float& digit : digits) digit = static_cast<float>(++first / place % kBase);
      SetValues(rondo::Tensor::FromFloats(ShapeOf(tensor), digits), tensor);
    });
    const Result<rondo::Model> coded =
        BuildOnnxModel(file.SerializeAsString(), stored.folder, stored.config, stored.limits);
    if (!coded || !coded->is_stack()) return Invalid("its weights are computed from its constants");
    for (const auto& [name, weight] : coded->stack().Parameters()) {
      sources[name].resize(Elements(weight.shape));
      for (auto [source, digit] : std::views::zip(sources[name], weight.view().ToFloats()))
        source += std::abs(digit) < kBase ? place * std::lround(digit) : 0;
    }
  }
  return sources;
}

bool HasSharedSource(const std::map<std::string, std::vector<int64_t>>& sources) {
  auto all = sources | std::views::values | std::views::join | std::ranges::to<std::vector>();
  std::erase(all, 0);
  std::ranges::sort(all);
  return std::ranges::adjacent_find(all) != all.end();
}

// Exporters merge equal initializers, such as biases of zeros. Each reader gets its own again, but
// for slices, which read it together.
void SeparateInitializers(Graph& graph) {
  for (int index = 0, count = graph.initializer_size(); index < count; ++index) {
    if (!TypeOf(graph.initializer(index).data_type()).transform(IsFloat).value_or(false)) continue;
    const std::string name = graph.initializer(index).name();
    const auto slices = [&](const Node& node) {
      return node.op_type() == "Slice" && std::ranges::contains(node.input(), name);
    };
    int readers = std::ranges::any_of(graph.node(), slices) ? 1 : 0;
    for (Node& node : *graph.mutable_node()) {
      for (std::string& input : *node.mutable_input()) {
        if (input != name || node.op_type() == "Slice" || readers++ == 0) continue;
        Tensor copy = graph.initializer(index);
        input = Format("{}/copy_{}", name, readers - 1);
        copy.set_name(input);
        *graph.add_initializer() = std::move(copy);
      }
    }
  }
}

Status SetStackWeights(const StoredFile& stored, const NamedTensors& weights, Model& file) {
  RONDO_ASSIGN(auto sources, FindSources(stored, file));
  if (HasSharedSource(sources)) {
    SeparateInitializers(*file.mutable_graph());
    RONDO_ASSIGN(sources, FindSources(stored, file));
  }
  std::vector<float> all(1 + ForEachSource(file, [](const std::string&, Tensor&, int64_t) {}), NAN);
  for (const auto& [name, own] : sources) {
    if (!weights.contains(name)) continue;
    for (const auto [source, value] : std::views::zip(own, weights.at(name).view().ToFloats())) {
      if (source >= 0 && source < std::ssize(all)) all[source] = value;
    }
  }
  ForEachSource(file, [&](const std::string& /*name*/, Tensor& tensor, int64_t first) {
    const std::span values = std::span(all).subspan(1 + first, Elements(ShapeOf(tensor)));
    if (std::ranges::any_of(values, [](float value) { return std::isnan(value); })) return;
    SetValues(rondo::Tensor::FromFloats(ShapeOf(tensor), values), tensor);
  });
  return {};
}

}  // namespace

Result<rondo::Model> StoredFile::Build() const {
  return BuildOnnxModel(bytes, folder, config, limits);
}

Metadata StoredFile::ReadMetadata() const {
  Metadata metadata;
  if (ModelMetadata file; file.ParseFromString(bytes)) {
    for (const Tensor::Entry& entry : file.metadata_props()) metadata[entry.key()] = entry.value();
  }
  return metadata;
}

Result<std::string> StoredFile::With(const rondo::Model& trained, const NamedTensors& weights,
                                     Metadata added) const {
  RONDO_ASSIGN(Model file, Parse(bytes, {folder, limits.file_bytes - std::ssize(bytes)}));
  if (trained.is_stack()) {
    RONDO_TRY(SetStackWeights(*this, weights, file));
  } else {
    ForEachConstant(file, [&](const std::string& name, Tensor& tensor) {
      const auto found = weights.find(name);
      if (found != weights.end() && found->second.shape == ShapeOf(tensor))
        SetValues(found->second, tensor);
    });
  }
  if (const std::optional<WellKnown> known = WellKnown::Find(bytes))
    added[std::string(WellKnown::kTrainedFromKey)] = known->sha256();
  google::protobuf::erase_if(*file.mutable_metadata_props(), [&](const Tensor::Entry& entry) {
    return added.contains(entry.key());
  });
  for (const auto& [key, value] : added) {
    Tensor::Entry& entry = *file.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  return file.SerializeAsString();
}

}  // namespace rondo::onnx
