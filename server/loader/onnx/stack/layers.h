// The layers of a native model, as a graph's nodes add them one by one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "rondo/v1/config.pb.h"
#include "server/loader/onnx/stack/cell.h"
#include "server/loader/onnx/stack/symbol.h"

namespace rondo::onnx::stack {

// A layer must take all the outputs of the layer before it, and is declined otherwise. Each method
// gives the new layer's outputs. Weights are f32, and not empty.
class Layers {
 public:
  // `width` is that of x, and zero for token ids.
  Layers(Size steps, Size batch, int64_t width) : steps_(steps), batch_(batch), width_(width) {}

  Size steps() const { return steps_; }
  Size batch() const { return batch_; }
  // Whether those are token ids, on their way to the embedding.
  bool AreIds(const Data& data) const { return width_ == 0 && data.parts == top_; }

  Symbol Embed(Symbol ids, const rondo::Tensor& table);  // [token ids, width].
  Symbol Multiply(Symbol x, rondo::Tensor weight);       // [outputs, inputs].
  Symbol AddBias(Symbol x, rondo::Tensor bias);
  Symbol Activate(Symbol x, const std::string& activation);
  // That this axis holds the features, all of them and in their order.
  void CheckFeatures(const Symbol& x, int64_t axis) const;

  // In the layouts of ONNX's operators, with the steps first.
  struct RecurrentInputs {
    Symbol x;
    std::optional<Symbol> lengths, h, c;
  };
  std::vector<Symbol> Recur(const CellKind& kind, const RecurrentInputs& inputs,
                            const CellWeights& weights);

  // Finds an output of the graph among the model's. It comes after all layers.
  Binding Bind(const std::string& name, const Symbol& output);

  // For BuildModel.
  NamedTensors TakeTensors();
  const v1::ModelConfig& config() const { return config_; }

 private:
  bool IsTop(const Data& data) const;
  void EndAtLastStep(const Data& data);
  v1::LayerConfig& AddLayer(const Data& input);
  void MakeTop(Data& data);
  bool IsPadded(const std::optional<Symbol>& lengths) const;
  Symbol State(Binding::Role role) const;
  void CheckState(const std::optional<Symbol>& given, Binding::Role role) const;
  bool BindState(const Data& data, Binding& binding) const;
  void BindY(const Data& data, Binding& binding);

  Size steps_, batch_;
  std::vector<Part> top_ = {{}};  // The outputs of the last layer so far, at every step.
  int64_t width_;                 // Of those together.
  int64_t other_parts_ = 0, linears_ = 0, recurrent_layers_ = 0;
  CellKind kind_;
  bool has_bias_ = false, padded_ = false, last_step_ = false, every_step_ = false;
  std::string missing_bias_;  // Its name, where the last layer is a linear one without it.
  NamedTensors tensors_;
  v1::ModelConfig config_;
};

}  // namespace rondo::onnx::stack
