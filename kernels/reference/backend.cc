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

  HostArena& arena() override { return arena_; }

  void Run(const StepArguments& in) override {
    if (!backend_.ok()) return;
    const StepRow* row = in.rows;
    for (const int count : in.counts) {
      for (const StepRow* end = row + count; row < end; ++row) Advance(in, *row);
    }
    for (const StepExport& wanted : std::span(in.exports, in.export_count)) {
      float* to = in.exported + wanted.to;
      for (const Matrix& state : {in.h, in.c}) {
        for (int64_t layer = 0; layer < layers_.spec.layers && !state.empty(); ++layer)
          to = std::copy_n(LayerOf(in, state, layer).row(wanted.row), state.columns, to);
      }
    }
  }

 private:
  static Matrix LayerOf(const StepArguments& in, const Matrix& state, int64_t layer) {
    return state.Columns(layer * in.layer_stride, state.columns);
  }

  void Advance(const StepArguments& in, const StepRow& row) const {
    Values x(in.x.columns);
    Convert(in.x.Columns(row.x, 1).data, in.x.type, x.data(), DType::kF64, in.x.columns);
    Inputs inputs{{Apply(layers_.before, x)}};
    for (int64_t layer = 0; layer < layers_.spec.layers; ++layer) {
      inputs.h0.push_back(Sequence::Read(LayerOf(in, in.h, layer), row.from));
      inputs.c0.push_back(Sequence::Read(LayerOf(in, in.c, layer), row.from));
    }
    const Outputs outputs = Forward(layers_.spec, weights_, inputs);
    Convert(Apply(layers_.after, outputs.y[0]).data(), DType::kF64, in.y.Columns(row.y, 1).data,
            in.y.type, in.y.columns);
    for (int64_t layer = 0; layer < layers_.spec.layers; ++layer) {
      Sequence::Write(outputs.hn[layer], LayerOf(in, in.h, layer), row.to);
      Sequence::Write(outputs.cn[layer], LayerOf(in, in.c, layer), row.to);
    }
  }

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
  std::vector<std::byte> memory_ = std::vector<std::byte>(1 << 20);
  HostArena arena_{memory_};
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
