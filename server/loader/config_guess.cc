#include "server/loader/config_guess.h"

#include <algorithm>
#include <optional>
#include <set>

#include "server/loader/config.h"

namespace rondo {
namespace {

constexpr std::string_view kWeightEnding = ".weight";

// The unused tensors, from which layers are picked.
class Leftovers {
 public:
  explicit Leftovers(const StateDict& dict) : names_(dict.unused_names()) {
    for (const std::string& name : names_) {
      if (!name.ends_with(kWeightEnding) || dict.FindShape(name)->size() != 2) continue;
      const std::string module = name.substr(0, name.size() - kWeightEnding.size());
      const Shape& shape = *dict.FindShape(name);
      modules_.push_back(
          {module, dict.StoredName(name), {shape[0], shape[1]}, names_.contains(module + ".bias")});
    }
    // Only a linear layer has a bias, so such a module is the likelier one.
    std::ranges::stable_partition(modules_, &Module::bias);
  }

  struct Module {
    std::string name;
    std::string stored_weight;  // The same for modules that are tied.
    Extent weight;
    bool bias;
  };

  std::optional<Module> Pick(const auto& fits) {
    const auto found = std::ranges::find_if(modules_, fits);
    if (found == modules_.end()) return std::nullopt;
    Module module = std::move(*found);
    picked_.push_back(module.name);
    modules_.erase(found);
    names_.erase(module.name + ".weight");
    names_.erase(module.name + ".bias");
    return module;
  }

  // What was not picked, by the outermost module of which nothing is used.
  std::set<std::string> Rest(const StateDict& dict) const {
    const auto needed = [&](const std::string& module) {
      const auto inside = [&](const std::string& name) {
        return (name + ".").starts_with(module + ".");
      };
      return dict.UsesAnyOf(module) || std::ranges::any_of(picked_, inside);
    };
    std::set<std::string> rest;
    for (const std::string& name : names_) {
      size_t end = name.find('.');
      while (end != std::string::npos && needed(name.substr(0, end))) end = name.find('.', end + 1);
      rest.insert(name.substr(0, end));
    }
    return rest;
  }

 private:
  std::set<std::string> names_;
  std::vector<Module> modules_;
  std::vector<std::string> picked_;
};

v1::LayerConfig& Prepend(v1::ModelConfig& config) {
  config.add_before();
  std::ranges::rotate(*config.mutable_before(), config.mutable_before()->end() - 1);
  return *config.mutable_before(0);
}

}  // namespace

std::string SuggestConfig(v1::ModelConfig config, const BareStack& model, const StateDict& dict) {
  if (model.spec.cell == Cell::kRnnTanh) config.mutable_recurrent()->set_activation("tanh");
  Leftovers leftovers(dict);
  int64_t width = model.output_size();
  std::set<std::string> in_head;
  while (const auto linear = leftovers.Pick([&](auto& at) {
    return at.weight.columns == width && !at.name.contains("emb") &&
           (at.bias || !in_head.contains(at.stored_weight));
  })) {
    config.add_after()->set_linear(linear->name);
    in_head.insert(linear->stored_weight);
    width = linear->weight.rows;
  }
  for (width = model.input_size(); !model.embedding;) {
    if (const auto table =
            leftovers.Pick([&](auto& at) { return at.weight.columns == width && !at.bias; })) {
      Prepend(config).set_embedding(table->name);
      break;
    }
    const auto linear = leftovers.Pick([&](auto& at) { return at.weight.rows == width; });
    if (!linear) break;
    Prepend(config).set_linear(linear->name);
    width = linear->weight.columns;
  }
  for (const std::string& name : leftovers.Rest(dict)) config.add_ignore(name);
  return ConfigText(config);
}

}  // namespace rondo
