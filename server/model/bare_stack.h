// A recurrent stack with a few plain layers around it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "kernels/matrix.h"
#include "kernels/spec.h"
#include "server/model/port.h"

namespace rondo {

// A tensor under its name in the model's file. One that the model lacks has no values.
struct Parameter {
  std::string name;
  Extent extent;
  std::vector<float> values;
};

struct Linear {
  Parameter weight;  // [outputs, inputs].
  Parameter bias;
};

struct LastStep {};

using Operation = std::variant<Linear, Activation, LastStep>;

struct BareStack {
  std::optional<Parameter> embedding;  // [token ids, width].
  std::optional<int32_t> padding_id;   // Whose row takes no gradient from the embedding.
  std::vector<Operation> before;
  StackSpec spec;
  StackWeights weights;
  std::vector<PerWeight<std::string>> weight_names;  // Empty for a weight that the stack lacks.
  std::vector<Operation> after;
  std::vector<Binding> bindings;  // Where it came from an ONNX file.

  // The widths of a floating-point x, and of y.
  int64_t input_size() const;
  int64_t output_size() const;
  bool last_step() const;
  // Of one sequence: h, and then any c.
  std::vector<Shape> StateShapes() const;
  // The multiply-adds of a forward pass, for each token.
  int64_t work() const;

  // Every tensor of weights in f32, by its name in the file. Taking them back keeps their shapes.
  NamedTensors Parameters() const;
  void SetParameters(const NamedTensors& parameters);
  // The shape of each parameter's gradient, by the gradient's name.
  std::map<std::string, Shape> ParameterGradients() const;
  // The names of all that a backward pass can return.
  std::vector<std::string> GradientNames() const;
};

inline std::string GradientName(const std::string& parameter) { return "grad." + parameter; }

}  // namespace rondo
