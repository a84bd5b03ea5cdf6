// An ONNX file as a graph whose weights are inputs, so that it has gradients and can be trained.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "server/model/model.h"

namespace rondo {

// Immutable. Any thread may call it.
struct Differentiable {
  struct Weight {
    Shape shape;
    std::shared_ptr<const std::vector<float>> values;
  };

  // As GraphSource's. The graph also takes each weight, in the order of their names, and then the
  // key of its random numbers. In training, it also gives the next value of each of `updated`.
  std::function<Result<graph::Graph>(std::span<const Shape> inputs, bool training)> import;
  // Of a bare stack, for pipelines of tensors: the file as a graph that has its weights.
  decltype(GraphSource::import) import_forward;

  std::map<std::string, Weight> weights;  // By their names in the file.
  std::vector<std::string> updated;       // Running statistics, which no optimiser changes.
  bool trains_otherwise = false;          // Whether it computes something else in training.
  std::set<std::string> probabilities;    // The outputs of a softmax.
  std::string structure;                  // A hash of its nodes. Checkpoints hold it.
  Signature signature;                    // That of the file as a graph.
};

// Every tensor of weights in f32, by its name in the file.
NamedTensors WeightsOf(const Model& model);

// The names of all that a backward pass can return. Empty where the model has none.
std::vector<std::string> GradientNames(const Model& model);

}  // namespace rondo
