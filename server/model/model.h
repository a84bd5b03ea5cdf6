// What a model is: plain data, which nothing changes once it is loaded.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "kernels/matrix.h"
#include "kernels/spec.h"
#include "server/model/graph.h"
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

struct Model {
  std::string name;
  int64_t version = 1;
  std::string hash;  // Of what it computes, in hexadecimal. Snapshots name their model by it.

  std::optional<Parameter> embedding;  // [token ids, width].
  std::optional<int32_t> padding_id;   // Whose row takes no gradient from the embedding.
  std::vector<Operation> before;
  StackSpec spec;
  StackWeights weights;
  std::vector<PerWeight<std::string>> weight_names;  // Empty for a weight that the stack lacks.
  std::vector<Operation> after;

  std::vector<Binding> bindings;       // Of a native model that was imported from ONNX.
  std::shared_ptr<const Graph> graph;  // In place of all the layers. The stack then has none.
  bool from_onnx = false;
  std::string engine_reason;       // Why an ONNX file is native, or is not.
  std::vector<std::string> notes;  // What an operator should know.
  bool expects_sequences = false;

  // The widths of a floating-point x, and of y. Zero where a graph leaves them open.
  int64_t input_size() const;
  int64_t output_size() const;
  bool last_step() const;
  // The tensors of one sequence's state, and how many values they hold: h and then any
  // c, or a graph's states and then any overlap.
  std::vector<Shape> StateShapes() const;
  int64_t state_size() const;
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
