#include "kernels/cuda/fused_step.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "kernels/cuda/configuration.h"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/weights.h"

namespace rondo::cuda {
namespace {

// Beyond these, large products and a persistent kernel pay for their launches. The last counts
// multiply-adds on the tensor cores.
constexpr int64_t kMaxWeights = int64_t{1} << 24;
constexpr int64_t kMaxBatch = 16384;
constexpr int64_t kMaxWork = int64_t{1} << 35;
constexpr int64_t kWideCost = 32;

// Writing y to the host value by value is slow for more than this.
constexpr int64_t kMaxDirectBytes = 2 << 10;

constexpr int64_t Ceil(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t Padded(int64_t count) { return Ceil(count, Stage::kGrain) * Stage::kGrain; }

// A stage without its memory.
Stage Outline(DType type, Extent extent, int64_t inputs, int64_t outputs, int64_t layer) {
  return {.weights = {nullptr, type, Padded(extent.rows), Padded(extent.columns)},
          .inputs = static_cast<int>(inputs),
          .outputs = static_cast<int>(outputs),
          .layer = static_cast<int>(layer)};
}

// A model's stages, and for each that is linear its layer.
struct Outlines {
  // Returns whether the kernel can run them.
  bool Add(std::span<const FusedStep::Dense> layers) {
    for (const FusedStep::Dense& dense : layers) {
      if (const Extent extent = dense.extent; !dense.weight.empty()) {
        all.emplace_back(Outline(DType::kF32, extent, extent.columns, extent.rows, Stage::kLinear),
                         &dense);
      }
      if (!dense.activation) continue;
      if (all.empty() || all.back().first.activated || OfRows(*dense.activation)) return false;
      all.back().first.activated = true;
      all.back().first.activation = *dense.activation;
    }
    return true;
  }

  bool Add(const StackSpec& stack) {
    for (int64_t layer = 0; layer < stack.layers; ++layer) {
      const int64_t inputs = stack.at(layer).input_size, units = stack.hidden_size;
      const Extent extent{units * SlotsOf(stack.cell), inputs + units};
      all.emplace_back(Outline(stack.precision, extent, inputs, units, layer), nullptr);
    }
    return stack.projection_size == 0 && stack.cell != Cell::kGruResetBefore;
  }

  int64_t MaxBatch() const {
    int64_t weights = 0, work = 0;
    for (const Stage& stage : all | std::views::keys) {
      weights += stage.weights.size();
      work += stage.weights.size() * (stage.weights.type == DType::kF32 ? kWideCost : 1);
    }
    if (weights > kMaxWeights || std::ssize(all) > Stages::kMax) return 0;
    return std::min(kMaxBatch, kMaxWork / work);
  }

  std::vector<std::pair<Stage, const FusedStep::Dense*>> all;
};

class GpuStep final : public FusedStep {
 public:
  GpuStep(Context& context, const Layers& layers, const Outlines& outlines, int multiprocessors)
      : context_(context),
        kernel_(StagesKernel(layers.spec.precision, layers.spec.cell)),
        max_batch_(outlines.MaxBatch()),
        stages_{.layers = static_cast<int>(layers.spec.layers), .cell = layers.spec.cell} {
    context_.Record(RONDO_CUDA(cudaFuncSetAttribute, kernel_,
                               cudaFuncAttributeMaxDynamicSharedMemorySize, Stages::kSharedBytes));
    int resident = 0;
    context_.Record(RONDO_CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor, &resident, kernel_,
                               Stages::kThreads, Stages::kSharedBytes));
    max_blocks_ = std::max(resident * multiprocessors, 1);
    for (const auto& [outline, dense] : outlines.all) {
      Stage& stage = stages_.at[stages_.count++] = outline;
      tallest_ = std::max(tallest_, stage.weights.rows);
      if (dense != nullptr) {
        Load(stage, dense->bias, {{dense->weight, stage.inputs}});
        continue;
      }
      const LayerSpec spec = layers.spec.at(stage.layer);
      const LayerWeights& weights = layers.weights[stage.layer];
      const Problem problem{spec.cell, spec.precision, Pass::kForward, PaddedSize(spec)};
      Load(stage, Bias(spec, weights),
           {{InputWeights(spec, weights), stage.inputs},
            {RecurrentWeights(spec, weights[kWeightHh], problem), problem.depth()}});
    }
  }

  int64_t max_batch() const override { return max_batch_; }

  HostArena& arena() override { return context_.arena(); }

  void Run(const StepArguments& arguments) override {
    const int64_t batch = arguments.counts[0];
    std::vector<Buffer> scratch;
    scratch.reserve(stages_.count + 2);
    // With room for all that have a state there, so that live streams' batches of ever-changing
    // sizes take the same blocks of the pool.
    const int64_t room = std::max(batch, std::min(arguments.h.rows, max_batch_));
    const auto allocate = [&](DType type, int64_t columns) {
      return scratch.emplace_back(context_.Allocate(type, {room, columns})).Rows(0, batch);
    };
    stages_.step = arguments;
    const int total = std::ranges::fold_left(arguments.counts, 0, std::plus());
    std::copy_n(arguments.rows, std::min(total, Stages::kFewRows), stages_.few);
    stages_.y = allocate(arguments.y.type, arguments.y.columns);
    if (stages_.y.bytes() <= kMaxDirectBytes) stages_.y = {};
    stages_.rows =
        allocate(DType::kI32, StepArguments::kMostSteps * sizeof(StepRow) / sizeof(int32_t))
            .row<StepRow>();
    for (Stage& stage : std::span(stages_.at, stages_.count))
      stage.operand = allocate(stage.weights.type, stage.weights.columns);
    if (!context_.ok() || batch + arguments.export_count == 0) return;
    const int64_t tiles = std::max<int64_t>(
        tallest_ / Stage::kGrain * Ceil(batch, Stages::kTileSequences), arguments.export_count);
    const Configuration launch({.grid = dim3(std::min(tiles, max_blocks_)),
                                .threads = Stages::kThreads,
                                .shared_bytes = Stages::kSharedBytes,
                                .cooperative = true},
                               context_.stream());
    context_.Record(launch.Launch(kernel_, &stages_));
  }

 private:
  struct Part {
    std::span<const float> values;
    int64_t columns;
  };

  // Puts the parts side by side. Whatever of them lies beyond the stage's weights is zero.
  void Load(Stage& stage, std::span<const float> bias, std::initializer_list<Part> parts) {
    const Extent extent{stage.weights.rows, stage.weights.columns};
    std::vector<float> weights(extent.size()), biases(extent.rows);
    std::ranges::copy(bias | std::views::take(extent.rows), biases.begin());
    int64_t first = 0;
    for (const auto& [values, columns] : parts) {
      for (int64_t row = 0; row < std::min(extent.rows, std::ssize(values) / columns); ++row) {
        std::copy_n(&values[row * columns], std::min(columns, extent.columns - first),
                    &weights[row * extent.columns + first]);
      }
      first += columns;
    }
    stage.weights =
        held_.emplace_back(context_.CopyOf(context_.Upload(weights, extent), stage.weights.type));
    stage.bias = held_.emplace_back(context_.Upload(biases, {1, extent.rows})).row();
  }

  Context& context_;
  const void* kernel_;
  int64_t max_batch_, max_blocks_;
  int64_t tallest_ = 0;  // The most rows of a stage.
  Stages stages_;
  std::vector<Buffer> held_;
};

}  // namespace

std::unique_ptr<FusedStep> MakeFusedStep(Context& context, const FusedStep::Layers& layers,
                                         int multiprocessors) {
  Outlines outlines;
  if (!outlines.Add(layers.before) || !outlines.Add(layers.spec) || !outlines.Add(layers.after) ||
      outlines.MaxBatch() == 0) {
    return nullptr;
  }
  return std::make_unique<GpuStep>(context, layers, outlines, multiprocessors);
}

}  // namespace rondo::cuda
