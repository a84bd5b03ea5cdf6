// What Triton's config puts between a request of the Open Inference Protocol and a model.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/model/model.h"

namespace rondo {

// A tensor has one shape for callers, and another in the model. The open sizes of the two go
// together, in their order.
struct TwoShapes {
  // Each is absent for a shape that does not fit its side. Open sizes stay open.
  std::optional<Shape> Inward(const Shape& shape) const;
  std::optional<Shape> Outward(const Shape& shape) const;

  Shape outer, inner;
};

struct TritonInterface {
  using Reshapes = std::map<std::string, TwoShapes, std::less<>>;

  // An input that the server fills for each request.
  struct Control {
    enum class Kind : uint8_t { kEnd, kSequenceId };

    Port port;  // For one sequence.
    Kind kind = Kind::kEnd;
    double no = 0, yes = 1;
  };

  // The model's ports in the shapes that callers know.
  static std::vector<Port> Outer(std::vector<Port> ports, const Reshapes& reshapes);

  Reshapes inputs, outputs;
  std::vector<Control> controls;
  bool lists_controls = false;
  std::string config;  // In JSON: the one that gives the file Triton's states, if it has those.
  // These two are of a bare stack that is served as it is, and so begins at zero: the states that
  // Triton's sequences begin with, and its file as a graph with those, for pipelines.
  NamedTensors first_states;
  std::shared_ptr<const Model> with_states;
};

}  // namespace rondo
