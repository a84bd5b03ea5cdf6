// Reads ONNX's recurrent nodes as the layers of a PyTorch stack.
#pragma once

#include <cstdint>
#include <string>

#include "base/tensor.h"
#include "onnx/onnx.pb.h"

namespace rondo::onnx::stack {

// The inputs of LSTM, GRU and RNN.
enum RecurrentInput : uint8_t { kX, kW, kR, kB, kLengths, kInitialH, kInitialC, kPeepholes };

// All that the layers of one stack have in common.
struct CellKind {
  bool operator==(const CellKind&) const = default;

  std::string op;
  int64_t directions = 1, hidden = 0;
  std::string activation;  // Of a plain RNN.
  bool reset_before = false;
};

int64_t DirectionsOf(const Node& node);

// Declines an attribute that a native stack lacks.
CellKind ReadCellKind(const Node& node);

struct CellWeights {
  const rondo::Tensor& w;
  const rondo::Tensor& r;
  const rondo::Tensor* b;  // Null for none.
};

// Adds one layer of the module "rnn". Absent biases become zeros.
void AddCellWeights(const CellKind& kind, int64_t layer, int64_t inputs, const CellWeights& weights,
                    NamedTensors& tensors);

}  // namespace rondo::onnx::stack
