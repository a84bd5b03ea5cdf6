#include "server/loader/stack_reader.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

constexpr float kLargestHalf = 65504;

// How a stack's tensors are named.
struct Naming {
  std::string prefix;
  bool cell = false;  // A cell's tensors have no layer number.

  std::string operator()(Weight weight, int64_t layer = 0, int64_t direction = 0) const {
    if (cell && layer == 0 && direction == 0) return prefix + std::string(Name(weight));
    return Format("{}{}_l{}{}", prefix, Name(weight), layer, direction == 1 ? "_reverse" : "");
  }

  std::string module() const { return prefix.substr(0, prefix.size() - prefix.ends_with('.')); }
};

std::vector<Naming> FindStacks(const std::set<std::string>& names) {
  std::vector<Naming> found;
  for (const std::string& name : names) {
    for (const bool cell : {false, true}) {
      const std::string ending = Naming{"", cell}(kWeightIh);
      if (name.ends_with(ending))
        found.emplace_back(name.substr(0, name.size() - ending.size()), cell);
    }
  }
  return found;
}

Result<Naming> FindNaming(const StateDict& dict, const v1::RecurrentConfig& config) {
  if (config.has_module()) {
    const Naming cell{StateDict::Child(config.module(), ""), true};
    return Naming{cell.prefix, dict.FindShape(cell(kWeightIh)) != nullptr};
  }
  // A module under two names is one stack.
  std::vector<Naming> found = FindStacks(dict.unused());
  if (found.empty()) found = FindStacks(dict.unused_names());
  if (found.empty()) {
    return Invalid(
        "no tensor's name ends in weight_ih_l0 or weight_ih, as that of a PyTorch LSTM, "
        "GRU or RNN does; the file has {}",
        Abridged(dict.unused() | std::views::transform(Quoted)));
  }
  if (found.size() == 1) return found[0];
  const auto module = [](const Naming& naming) { return Quoted(naming.module()); };
  return Invalid(R"(the file holds the stacks {}, and a model has one; choose it in the config: )"
                 R"({{"recurrent": {{"module": {}}}}})",
                 Abridged(found | std::views::transform(module)), module(found[0]));
}

Result<Cell> ChooseCell(int64_t gates, const v1::RecurrentConfig& config) {
  if (config.reset_before() && gates != 3) {
    return Invalid("the config sets resetBefore, which only a GRU has; the stack is none");
  }
  const std::string& activation = config.activation();
  if (!activation.empty() && gates != 1) {
    return Invalid(
        "the config sets a recurrent activation, which only a plain RNN has; the stack "
        "is {}",
        gates == 4 ? "an LSTM" : "a GRU");
  }
  if (gates == 4) return Cell::kLstm;
  if (gates == 3) return config.reset_before() ? Cell::kGruResetBefore : Cell::kGru;
  if (activation.empty() || activation == "tanh") return Cell::kRnnTanh;
  if (activation == "relu") return Cell::kRnnRelu;
  if (activation == "sigmoid") return Cell::kRnnSigmoid;
  return Invalid("the config's recurrent activation is {}; there are tanh, relu and sigmoid",
                 Quoted(activation));
}

// The first layer's shapes settle all the others.
Status InferSpec(const StateDict& dict, const Naming& name, const v1::RecurrentConfig& config,
                 StackSpec& spec) {
  RONDO_ASSIGN(const Extent input, dict.ExtentOf(name(kWeightIh)));
  RONDO_ASSIGN(const Extent recurrent, dict.ExtentOf(name(kWeightHh)));
  spec.input_size = input.columns;
  spec.hidden_size = recurrent.columns;
  if (dict.FindShape(name(kWeightHr)) != nullptr) {
    RONDO_ASSIGN(const Extent projection, dict.ExtentOf(name(kWeightHr)));
    spec.projection_size = projection.rows;
    spec.hidden_size = projection.columns;
  }
  const int64_t gates = spec.projection_size > 0 ? 4 : recurrent.rows / spec.hidden_size;
  if (recurrent.rows % spec.hidden_size != 0 || (gates != 1 && gates != 3 && gates != 4)) {
    return Invalid(
        "tensor {} has shape [{}, {}]; its rows need to be 4 (LSTM), 3 (GRU) or 1 (RNN) "
        "times the hidden size, {}",
        Quoted(name(kWeightHh)), recurrent.rows, recurrent.columns, spec.hidden_size);
  }
  RONDO_ASSIGN(spec.cell, ChooseCell(gates, config));
  const auto has = [&](int64_t layer, int64_t direction, std::initializer_list<Weight> any_of) {
    return std::ranges::any_of(
        any_of, [&](Weight at) { return dict.FindShape(name(at, layer, direction)); });
  };
  spec.bias = has(0, 0, {kBiasIh, kBiasHh});
  spec.directions = has(0, 1, {kWeightIh, kWeightHh}) ? 2 : 1;
  while (has(spec.layers, 0, {kWeightIh, kWeightHh})) ++spec.layers;
  return {};
}

Status CheckRange(const Parameter& parameter, DType precision) {
  for (const float value : parameter.values) {
    if (std::isfinite(value) && (precision != DType::kF16 || std::abs(value) <= kLargestHalf))
      continue;
    return Invalid("tensor {} holds {}; a weight needs to be finite in {}", Quoted(parameter.name),
                   value, Name(precision));
  }
  return {};
}

}  // namespace

Status ReadStack(StateDict& dict, const v1::RecurrentConfig& config, BareStack& model) {
  RONDO_ASSIGN(const Naming name, FindNaming(dict, config));
  StackSpec& spec = model.spec;
  RONDO_TRY(InferSpec(dict, name, config, spec));
  const std::string meaning = Format("for {} with {} inputs and {} hidden units", Name(spec.cell),
                                     spec.input_size, spec.hidden_size);
  model.weights.resize(spec.count());
  model.weight_names.resize(spec.count());
  for (int64_t index = 0; index < spec.count(); ++index) {
    for (const Weight weight : kWeights) {
      const auto [rows, columns] = spec.at(index).extent(weight);
      if (rows == 0) continue;
      RONDO_ASSIGN(Parameter parameter,
                   dict.Take(name(weight, index / spec.directions, index % spec.directions),
                             IsBias(weight) ? Shape{columns} : Shape{rows, columns}, meaning));
      RONDO_TRY(CheckRange(parameter, spec.precision));
      model.weights[index][weight] = std::move(parameter.values);
      model.weight_names[index][weight] = std::move(parameter.name);
    }
  }
  return {};
}

}  // namespace rondo
