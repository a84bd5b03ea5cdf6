// ONNX Runtime at its best for one thread: all optimisations, denormals as zero, and every tensor
// allocated beforehand.
#include <onnxruntime/core/session/onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "bench/models/side.h"
#include "server/loader/onnx/file.h"

namespace rondo::bench {
namespace {

class OnnxRuntimeSide final : public Side {
 public:
  explicit OnnxRuntimeSide(const ModelCase& model) : model_(model) {}

  Status Load(const NamedTensors& /*inputs*/) override {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1).SetInterOpNumThreads(1).SetGraphOptimizationLevel(
        ORT_ENABLE_ALL);
    options.AddConfigEntry("session.set_denormal_as_zero", "1");
    session_ = Ort::Session(environment_, model_.path.c_str(), options);
    input_names_ = session_.GetInputNames();
    output_names_ = session_.GetOutputNames();
    for (const std::string& name : input_names_) inputs_.push_back(name.c_str());
    for (const std::string& name : output_names_) outputs_.push_back(name.c_str());
    return {};
  }

  Result<NamedTensors> Run(const NamedTensors& inputs) override {
    const auto [streams, steps] = model_.StreamsAndSteps(inputs);
    streams_ = std::vector<Stream>(streams);
    steps_ = steps;
    NamedTensors results;
    for (int64_t index = 0; index < std::ssize(streams_); ++index) {
      Stream& stream = streams_[index];
      for (int64_t step = 0; step < steps_; ++step)
        stream.inputs.push_back(InputsAt(inputs, index, step));
      for (size_t output = 0; output < outputs_.size(); ++output)
        stream.outputs.emplace_back(nullptr);
      for (int64_t step = 0; step < steps_; ++step) Call(stream, step, &results);
    }
    for (auto& [name, tensor] : results) tensor.shape[0] = std::ssize(streams_);
    return results;
  }

  Result<double> Time(int64_t calls) override {
    const auto began = std::chrono::steady_clock::now();
    for (int64_t call = 0; call < calls; ++call) {
      for (Stream& stream : streams_) {
        for (int64_t step = 0; step < steps_; ++step) Call(stream, step, nullptr);
      }
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }

 private:
  struct Stream {
    std::vector<std::vector<Ort::Value>> inputs;  // By step.
    std::vector<Ort::Value> outputs;
  };

  std::vector<Ort::Value> InputsAt(const NamedTensors& inputs, int64_t stream, int64_t step) {
    std::vector<Ort::Value> values;
    for (const std::string& name : input_names_) {
      const bool constant = model_.constants.contains(name), state = model_.states.contains(name);
      const Tensor& tensor = constant ? model_.constants.at(name) : inputs.at(name);
      const Shape shape = constant ? tensor.shape : StepShape(tensor, state);
      const int64_t bytes = Elements(shape) * SizeOf(tensor.type);
      values.push_back(Ort::Value::CreateTensor(
          allocator_, shape.data(), shape.size(),
          static_cast<ONNXTensorElementDataType>(onnx::NumberOf(tensor.type))));
      const int64_t first = constant ? 0 : state ? stream : stream * steps_ + step;
      std::copy_n(tensor.bytes.data() + first * bytes, bytes,
                  static_cast<char*>(values.back().GetTensorMutableRawData()));
    }
    return values;
  }

  // Appends the outputs to any `results`. Each next state then changes places with its input.
  void Call(Stream& stream, int64_t step, NamedTensors* results) {
    session_.Run(run_options_, inputs_.data(), stream.inputs[step].data(), inputs_.size(),
                 outputs_.data(), stream.outputs.data(), outputs_.size());
    for (size_t output = 0; output < outputs_.size(); ++output) {
      const auto state = std::ranges::find(model_.states, output_names_[output],
                                           [](auto& at) -> auto& { return at.second; });
      const bool is_state = state != model_.states.end();
      if (results != nullptr && (!is_state || step + 1 == steps_)) {
        Append(stream.outputs[output], is_state, (*results)[output_names_[output]]);
      }
      if (!is_state) continue;
      const size_t input = std::ranges::find(input_names_, state->first) - input_names_.begin();
      std::swap(stream.outputs[output], stream.inputs[(step + 1) % steps_][input]);
    }
  }

  void Append(const Ort::Value& value, bool state, Tensor& to) const {
    const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
    to.type = onnx::TypeOf(info.GetElementType()).value_or(DType::kOpaque);
    to.shape = info.GetShape();
    to.bytes.append(static_cast<const char*>(value.GetTensorRawData()),
                    Elements(to.shape) * SizeOf(to.type));
    to.shape.insert(to.shape.begin(), state ? 1 : 2, steps_);
  }

  const ModelCase& model_;
  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR, "bench"};
  Ort::Session session_{nullptr};
  Ort::AllocatorWithDefaultOptions allocator_;
  Ort::RunOptions run_options_;
  std::vector<std::string> input_names_, output_names_;
  std::vector<const char*> inputs_, outputs_;
  std::vector<Stream> streams_;
  int64_t steps_ = 1;
};

}  // namespace

std::unique_ptr<Side> MakeOnnxRuntimeSide(const ModelCase& model) {
  return std::make_unique<OnnxRuntimeSide>(model);
}

}  // namespace rondo::bench
