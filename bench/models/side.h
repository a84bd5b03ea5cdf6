// One side of the benchmark of whole models.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <ranges>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "kernels/backend.h"
#include "onnx/onnx.pb.h"

namespace rondo::bench {

struct ModelCase {
  bool IsNextState(const std::string& output) const {
    return std::ranges::contains(states | std::views::values, output);
  }
  std::pair<int64_t, int64_t> StreamsAndSteps(const NamedTensors& inputs) const {
    const auto signal =
        std::ranges::find_if(inputs, [&](auto& at) { return !states.contains(at.first); });
    return {signal->second.shape.at(0), signal->second.shape.at(1)};
  }

  std::string path;
  onnx::Model file;
  NamedTensors constants;
  std::map<std::string, std::string> states;  // The output of each, by its input.
};

// Tensors are [streams, steps, ...], and those of states [streams, ...].
class Side {
 public:
  virtual ~Side() = default;

  // For the shapes of one stream's step in those tensors.
  virtual Status Load(const NamedTensors& inputs) = 0;
  // The inputs outlive all use of the side until the next Run.
  virtual Result<NamedTensors> Run(const NamedTensors& inputs) = 0;
  // The seconds of that many calls of the last Run's streams, with the state carried on.
  virtual Result<double> Time(int64_t calls) = 0;
  virtual Result<std::string> Explain() { return Invalid("this side explains nothing"); }
};

// The case outlives them.
std::unique_ptr<Side> MakeRondoSide(const ModelCase& model, std::unique_ptr<Backend> backend,
                                    DType precision);
// A call is a step of AdamW on the file's own inputs, with "targets" and any "quantiles". Run takes
// two, and gives the first moments after the first, and the "peak_bytes" of the second.
std::unique_ptr<Side> MakeTrainerSide(const ModelCase& model, std::unique_ptr<Backend> backend,
                                      DType precision);
std::unique_ptr<Side> MakeInterpreterSide(const ModelCase& model);
std::unique_ptr<Side> MakeOnnxRuntimeSide(const ModelCase& model);

// Of one stream's step.
inline Shape StepShape(const Tensor& tensor, bool state) {
  return {tensor.shape.begin() + (state ? 1 : 2), tensor.shape.end()};
}

}  // namespace rondo::bench
