#include "server/model/bare_stack.h"

#include <algorithm>
#include <ranges>

namespace rondo {
namespace {

// Calls visit(name, shape, values) for each parameter. One that serves twice comes twice.
void ForEachParameter(auto& stack, const auto& visit) {
  const auto add = [&](const std::string& name, Extent extent, bool bias, auto& values) {
    if (extent.size() == 0) return;
    visit(name, bias ? Shape{extent.columns} : Shape{extent.rows, extent.columns}, values);
  };
  if (auto& table = stack.embedding) add(table->name, table->extent, false, table->values);
  for (auto* operations : {&stack.before, &stack.after}) {
    for (auto& operation : *operations) {
      if (auto* linear = std::get_if<Linear>(&operation)) {
        add(linear->weight.name, linear->weight.extent, false, linear->weight.values);
        add(linear->bias.name, linear->bias.extent, true, linear->bias.values);
      }
    }
  }
  for (int64_t index = 0; index < stack.spec.count(); ++index) {
    for (const Weight weight : kWeights) {
      add(stack.weight_names[index][weight], stack.spec.at(index).extent(weight), IsBias(weight),
          stack.weights[index][weight]);
    }
  }
}

}  // namespace

int64_t BareStack::input_size() const {
  for (const Operation& operation : before) {
    if (const auto* linear = std::get_if<Linear>(&operation)) return linear->weight.extent.columns;
  }
  return spec.input_size;
}

int64_t BareStack::output_size() const {
  for (const Operation& operation : after | std::views::reverse) {
    if (const auto* linear = std::get_if<Linear>(&operation)) return linear->weight.extent.rows;
  }
  return spec.output_size();
}

bool BareStack::last_step() const {
  return std::ranges::any_of(after, [](auto& at) { return std::holds_alternative<LastStep>(at); });
}

std::vector<Shape> BareStack::StateShapes() const {
  std::vector<Shape> shapes = {{spec.count(), spec.h_size()}};
  if (spec.c_size() > 0) shapes.push_back({spec.count(), spec.c_size()});
  return shapes;
}

int64_t BareStack::work() const {
  int64_t total = 0;
  for (int64_t index = 0; index < spec.count(); ++index) total += spec.at(index).parameters();
  for (const auto* operations : {&before, &after}) {
    for (const Operation& operation : *operations) {
      if (const auto* linear = std::get_if<Linear>(&operation))
        total += linear->weight.extent.size();
    }
  }
  return total;
}

NamedTensors BareStack::Parameters() const {
  NamedTensors parameters;
  ForEachParameter(*this, [&](const std::string& own, Shape shape, const auto& values) {
    parameters[own] = Tensor::FromFloats(std::move(shape), values);
  });
  return parameters;
}

void BareStack::SetParameters(const NamedTensors& parameters) {
  ForEachParameter(*this, [&](const std::string& own, const Shape&, auto& values) {
    values = parameters.at(own).view().ToFloats();
  });
}

std::map<std::string, Shape> BareStack::ParameterGradients() const {
  std::map<std::string, Shape> shapes;
  ForEachParameter(*this, [&](const std::string& own, Shape shape, const auto&) {
    shapes[GradientName(own)] = std::move(shape);
  });
  return shapes;
}

std::vector<std::string> BareStack::GradientNames() const {
  std::vector<std::string> names = {"dx", "dh0"};
  if (spec.c_size() > 0) names.emplace_back("dc0");
  std::ranges::copy(ParameterGradients() | std::views::keys, std::back_inserter(names));
  return names;
}

}  // namespace rondo
