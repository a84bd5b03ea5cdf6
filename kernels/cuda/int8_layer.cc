#include "kernels/cuda/int8_layer.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>
#include <vector>

#include "kernels/cuda/weights.h"

namespace rondo::cuda {
namespace {

// The largest magnitude in each row, or NaN where one is not finite.
std::vector<float> PeaksOf(const std::vector<float>& matrix, int64_t columns) {
  const auto peak = [](const auto& row) {
    if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); })) return NAN;
    return std::abs(std::ranges::max(row, {}, [](float value) { return std::abs(value); }));
  };
  return matrix | std::views::chunk(columns) | std::views::transform(peak) |
         std::ranges::to<std::vector>();
}

// Each row is filled up to whole slices.
Buffer UploadBytes(Context& context, const std::vector<float>& matrix, int64_t columns) {
  const std::vector<float> peaks = PeaksOf(matrix, columns);
  const Extent extent{std::ssize(peaks), RoundUp(columns, kSliceBytes)};
  std::vector<int8_t> bytes(extent.size());
  for (const auto [row, peak] : std::views::enumerate(peaks)) {
    const double factor = double{kTopLevel} / peak;
    for (int64_t at = 0; peak > 0 && at < columns; ++at) {
      bytes[row * extent.columns + at] =
          static_cast<int8_t>(std::lround(matrix[row * columns + at] * factor));
    }
  }
  return context.Upload(bytes.data(), DType::kI8, extent);
}

Workload WorkloadOf(const LayerSpec& spec, const Layer::Load& load) {
  return {{spec.cell, DType::kI8, Pass::kForward, PaddedSize(spec)},
          load.batch,
          load.steps,
          static_cast<int>(load.directions),
          static_cast<int>(spec.input_size)};
}

class Int8Layer : public Layer {
 public:
  Int8Layer(Launcher& launcher, const LayerSpec& spec, const LayerWeights& weights)
      : launcher_(launcher), spec_(spec) {
    Context& context = launcher.context();
    const Problem problem = WorkloadOf(spec, {}).problem;
    const Extent slots{1, problem.rows()};
    const std::vector<float> input = InputWeights(spec, weights);
    const std::vector<float> recurrent = RecurrentWeights(spec, weights[kWeightHh], problem);
    bias_ = context.Upload(Bias(spec, weights), slots);
    input_ = UploadBytes(context, input, spec.input_size);
    recurrent_ = UploadBytes(context, FilledRows(recurrent, problem), problem.depth());
    input_peaks_ = context.Upload(PeaksOf(input, spec.input_size), slots);
    recurrent_peaks_ = context.Upload(PeaksOf(recurrent, problem.depth()), slots);
  }

  std::string_view kernel(const Load& /*load*/) const override { return "tiled"; }

  int64_t TapeBytes(const Window& /*window*/) override { return 0; }

  void Forward(const ForwardArguments& arguments) override { Run({{this, &arguments}}); }
  void ForwardBeside(const ForwardArguments& own, Layer& other,
                     const ForwardArguments& others) override {
    Run({{this, &own}, {static_cast<Int8Layer*>(&other), &others}});
  }

  void Backward(const BackwardArguments& /*arguments*/) override {
    launcher_.context().Record(Fail(Code::kUnimplemented, "an int8 layer has no gradients"));
  }

 private:
  void Run(std::initializer_list<std::pair<Int8Layer*, const ForwardArguments*>> directions) {
    const Window& window = directions.begin()->second->window;
    Launch launch(launcher_, WorkloadOf(spec_, {}).problem, spec_, window,
                  static_cast<int>(directions.size()));
    std::vector<const void*> addresses;
    for (const auto& [layer, in] : directions) {
      launch.Add({.h = in->state.h.row(),
                  .c = in->state.c.row(),
                  .bias = layer->bias_.row(),
                  .y = in->y.data},
                 {.x = in->x,
                  .input = layer->input_,
                  .recurrent = layer->recurrent_,
                  .input_peaks = layer->input_peaks_.row(),
                  .recurrent_peaks = layer->recurrent_peaks_.row()});
      addresses.insert(addresses.end(),
                       {in->x.data, in->y.data, in->state.h.data, in->state.c.data});
    }
    launch.Run(graphs_, std::move(addresses), [] {}, [] {});
  }

  Launcher& launcher_;
  LayerSpec spec_;
  Buffer bias_, input_, recurrent_, input_peaks_, recurrent_peaks_;
  GraphCache graphs_;
};

}  // namespace

Result<std::unique_ptr<Layer>> MakeInt8Layer(Launcher& launcher, const LayerSpec& spec,
                                             const LayerWeights& weights) {
  // States have a fixed scale. Those of the others are unbounded, or lose too much by it.
  if (Gates(spec.cell) == 1 || spec.projection_size > 0) {
    return Fail(Code::kUnimplemented,
                "on a GPU, int8 is for GRUs and for LSTMs with no projection");
  }
  if (RankPlans(WorkloadOf(spec, {.directions = 2}), launcher.capacity()).empty())
    return Fail(Code::kUnimplemented, "int8 layers need a Hopper GPU or the CPU");
  return std::make_unique<Int8Layer>(launcher, spec, weights);
}

}  // namespace rondo::cuda
