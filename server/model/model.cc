#include "server/model/model.h"

#include <array>
#include <ranges>
#include <utility>

#include "server/model/pipeline.h"

namespace rondo {
namespace {

void AddOwnPorts(const BareStack& stack, Signature& signature) {
  signature.inputs = {stack.embedding
                          ? Port{"x", DType::kI64, {kAnySize, kAnySize}}
                          : Port{"x", DType::kF32, {kAnySize, kAnySize, stack.input_size()}}};
  Shape y = {kAnySize, kAnySize, stack.output_size()};
  if (stack.last_step()) y.erase(y.begin());
  signature.outputs = {{"y", DType::kF32, std::move(y)}};
  for (const auto& [name, shape] : std::views::zip(std::array{"hn", "cn"}, stack.StateShapes())) {
    signature.outputs.push_back({name, DType::kF32, {shape[0], kAnySize, shape[1]}});
  }
}

Signature SignatureOf(const BareStack& stack) {
  Signature signature{.input_size = stack.input_size(),
                      .output_size = stack.output_size(),
                      .last_step = stack.last_step()};
  for (const auto& [name, shape] : std::views::zip(std::array{"h0", "c0"}, stack.StateShapes())) {
    signature.states.push_back({{name, DType::kF32, shape}});
  }
  if (stack.bindings.empty()) AddOwnPorts(stack, signature);
  for (const Binding& binding : stack.bindings) {
    if (binding.carried) continue;
    (binding.is_input() ? signature.inputs : signature.outputs).push_back(binding.port());
  }
  return signature;
}

}  // namespace

const Signature& Model::callers_signature() const {
  return pipeline ? pipeline->signature : signature;
}

Model Model::Of(BareStack stack, std::string hash) {
  Signature signature = SignatureOf(stack);
  Model model = Of(std::move(signature), std::move(stack), std::move(hash));
  model.precision = model.stack().spec.precision;
  model.work = model.stack().work();
  return model;
}

Model Model::Of(Signature signature, Computation computation, std::string hash) {
  Identity identity{std::move(hash), signature.StoredStates()};
  return {.signature = std::move(signature),
          .identity = std::move(identity),
          .computation = std::move(computation)};
}

}  // namespace rondo
