#include "kernels/reference/backend.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "kernels/reference/reference.h"

namespace rondo::reference {
namespace {

// One sequence's rows among the matrices of a window.
struct Sequence {
  const Window& window;
  int64_t rank;
  int64_t length;

  Steps ReadState(const Matrix& from) const { return {Read(from, rank)}; }
  void WriteState(const Steps& from, const Matrix& to) const { Write(from[0], to, rank); }

  Steps ReadTokens(const Matrix& from) const {
    Steps steps;
    for (int64_t t = 0; t < length; ++t) steps.push_back(Read(from, window.offset(t) + rank));
    return steps;
  }
  void WriteTokens(const Steps& from, const Matrix& to) const {
    for (int64_t t = 0; t < length; ++t) Write(from[t], to, window.offset(t) + rank);
  }

  Inputs ReadInputs(const ForwardArguments& from) const {
    return {ReadTokens(from.x), ReadState(from.state.h), ReadState(from.state.c)};
  }

  static Values Read(const Matrix& from, int64_t row) {
    return {from.row(row), from.row(row) + from.columns};
  }
  static void Write(const Values& from, const Matrix& to, int64_t row) {
    std::ranges::copy(from, to.row(row));
  }
};

class ReferenceLayer : public Layer {
 public:
  ReferenceLayer(const LayerSpec& spec, const LayerWeights& weights)
      : spec_{spec}, weights_{weights} {}

  std::string_view kernel(const Load& /*load*/) const override { return "reference"; }
  int64_t TapeBytes(const Window& /*window*/) override { return 0; }

  void Forward(const ForwardArguments& arguments) override {
    for (const auto [rank, length] : std::views::enumerate(arguments.window.Lengths())) {
      const Sequence sequence{arguments.window, rank, length};
      const Outputs out = reference::Forward(spec_, weights_, sequence.ReadInputs(arguments));
      sequence.WriteTokens(out.y, arguments.y);
      sequence.WriteState(out.hn, arguments.state.h);
      sequence.WriteState(out.cn, arguments.state.c);
    }
  }

  void Backward(const BackwardArguments& arguments) override {
    const ForwardArguments& forward = arguments.forward;
    for (const auto [rank, length] : std::views::enumerate(forward.window.Lengths())) {
      const Sequence sequence{forward.window, rank, length};
      Inputs inputs = sequence.ReadInputs(forward);
      inputs.dy = sequence.ReadTokens(arguments.dy);
      inputs.dhn = sequence.ReadState(arguments.dstate.h);
      inputs.dcn = sequence.ReadState(arguments.dstate.c);
      const Outputs out =
          reference::Backward(spec_, weights_, inputs, {sequence.ReadTokens(forward.y)});
      sequence.WriteTokens(out.dx, arguments.dx);
      sequence.WriteState(out.dh0, arguments.dstate.h);
      sequence.WriteState(out.dc0, arguments.dstate.c);
      if (arguments.gradients == nullptr) continue;
      for (const auto& [from, to] : std::views::zip(out.gradients[0], *arguments.gradients)) {
        std::transform(from.begin(), from.end(), to.row(), to.row(), std::plus());
      }
    }
  }

 private:
  StackSpec spec_;
  StackWeights weights_;
};

// It views its layers.
class ReferenceStep : public FusedStep {
 public:
  ReferenceStep(Backend& backend, const Layers& layers)
      : backend_(backend),
        layers_(layers),
        weights_(layers.weights.begin(), layers.weights.end()) {}

  int64_t max_batch() const override { return 1024; }

  void Run(const StepArguments& in) override {
    const int64_t batch = in.y.rows;
    const auto row_at = [](const Matrix& rows, int64_t index) {
      return rows.empty() ? index : *rows.row<int32_t>(index);
    };
    std::vector<Outputs> solved(batch);
    for (auto [sequence, outputs] : std::views::enumerate(solved)) {
      Values x(in.x.columns);
      Convert(in.x.Rows(row_at(in.x_rows, sequence), 1).data, in.x.type, x.data(), DType::kF64,
              in.x.columns);
      Inputs inputs{{Apply(layers_.before, x)}};
      for (int64_t at = sequence; at < batch * layers_.spec.layers; at += batch) {
        inputs.h0.push_back(Sequence::Read(in.h, row_at(in.from_rows, at)));
        inputs.c0.push_back(Sequence::Read(in.c, row_at(in.from_rows, at)));
      }
      outputs = Forward(layers_.spec, weights_, inputs);
    }
    for (const auto [sequence, outputs] : std::views::enumerate(solved)) {
      Convert(Apply(layers_.after, outputs.y[0]).data(), DType::kF64, in.y.Rows(sequence, 1).data,
              in.y.type, in.y.columns);
      for (int64_t layer = 0; layer < layers_.spec.layers; ++layer) {
        Sequence::Write(outputs.hn[layer], in.h, row_at(in.to_rows, layer * batch + sequence));
        Sequence::Write(outputs.cn[layer], in.c, row_at(in.to_rows, layer * batch + sequence));
      }
    }
  }

 private:
  static std::vector<float> Linear(const Dense& layer, const Values& x) {
    if (layer.weight.empty()) return {x.begin(), x.end()};
    std::vector<float> y(layer.extent.rows);
    for (auto [row, sum] : std::views::enumerate(y)) {
      sum = static_cast<float>(std::inner_product(x.begin(), x.end(),
                                                  &layer.weight[row * layer.extent.columns],
                                                  layer.bias.empty() ? 0.0 : layer.bias[row]));
    }
    return y;
  }

  Values Apply(std::span<const Dense> layers, Values x) const {
    for (const Dense& layer : layers) {
      std::vector<float> y = Linear(layer, x);
      if (layer.activation) {
        backend_.Activate(*layer.activation, {y.data(), DType::kF32, 1, std::ssize(y)});
      }
      x.assign(y.begin(), y.end());
    }
    return x;
  }

  Backend& backend_;
  Layers layers_;
  StackWeights weights_;
};

}  // namespace

std::unique_ptr<FusedStep> Backend::MakeFusedStep(const FusedStep::Layers& layers) {
  return std::make_unique<ReferenceStep>(*this, layers);
}

Resumable Backend::PackLayer(LayerSpec spec, const LayerWeights& weights,
                             std::unique_ptr<Layer>& made) {
  made = std::make_unique<ReferenceLayer>(spec, weights);
  co_return;
}

}  // namespace rondo::reference
