#include "kernels/cuda/backend.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/driver.h"
#include "kernels/cuda/fused_step.h"
#include "kernels/cuda/int8_layer.h"
#include "kernels/cuda/layer.h"
#include "kernels/cudnn/layer.h"
#include "kernels/projected_layer.h"

namespace rondo::cuda {
namespace {

// Folding a projection into the recurrent weights makes them larger, which pays only while they
// stay on the chip.
constexpr int64_t kLargestFolded = 1024;

// Chooses between our kernels and cuDNN for each layer.
class Gpu final : public Context {
 public:
  Gpu(Resources resources, const Capacity& capacity, const Options& options)
      : Context(std::move(resources), options.memory_limit, capacity.hopper),
        launcher_(*this, capacity, options),
        multiprocessors_(capacity.multiprocessors),
        cudnn_only_(options.kernels == Kernels::kCudnn || properties().major < 8) {}

  Result<std::unique_ptr<Layer>> MakeLayer(const LayerSpec& spec,
                                           const LayerWeights& weights) override {
    if (spec.precision == DType::kI8) {
      if (cudnn_only_) return Fail(Code::kUnimplemented, "cuDNN has no int8 layers");
      return MakeInt8Layer(launcher_, spec, weights);
    }
    const bool projected = spec.projection_size > 0;
    if (cudnn_only_ ||
        (projected && spec.hidden_size > std::max(kLargestFolded, spec.projection_size))) {
      if (!tuner_) {
        RONDO_ASSIGN(cudnn::Handle handle, cudnn::Handle::Create(stream()));
        tuner_.emplace(*this, std::move(handle));
      }
      return cudnn::MakeLayer(*tuner_, spec, weights);
    }
    return projected ? MakeProjectedLayer(*this, spec, weights)
                     : cuda::MakeLayer(launcher_, spec, weights);
  }

  std::unique_ptr<FusedStep> MakeFusedStep(const FusedStep::Layers& layers) override {
    if (cudnn_only_ || layers.spec.precision == DType::kI8) return nullptr;
    return cuda::MakeFusedStep(*this, layers, multiprocessors_);
  }

 private:
  Launcher launcher_;
  int multiprocessors_;
  bool cudnn_only_;
  std::optional<cudnn::Tuner> tuner_;  // cuDNN is loaded for the first layer that needs it.
};

}  // namespace

Result<int> CountDevices() {
  return QueryDriver().transform([](const Driver& driver) { return int(driver.gpus.size()); });
}

Result<std::unique_ptr<Backend>> Open(const Options& options) {
  RONDO_ASSIGN(const Driver driver, QueryDriver());
  if (options.ordinal < 0 || options.ordinal >= std::ssize(driver.gpus)) {
    return Fail(Code::kNotFound, "there is no cuda:{}; the last GPU is cuda:{}", options.ordinal,
                driver.gpus.size() - 1);
  }
  RONDO_TRY(CheckCudaVariantFits(driver, driver.gpus[options.ordinal]));
  RONDO_ASSIGN(Context::Resources resources,
               Context::Acquire(options.ordinal, options.arena_bytes));
  RONDO_ASSIGN(const Capacity capacity, Launcher::Measure(resources.properties, options));
  return std::make_unique<Gpu>(std::move(resources), capacity, options);
}

}  // namespace rondo::cuda
