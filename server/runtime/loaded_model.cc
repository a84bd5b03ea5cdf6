#include "server/runtime/loaded_model.h"

#include "server/runtime/device.h"

namespace rondo {

LoadedModel::LoadedModel(Device& device, std::shared_ptr<const Model> model,
                         std::unique_ptr<Engine> engine)
    : device_(device),
      model_(std::move(model)),
      engine_(std::move(engine)),
      kernels_{engine_->kernel(Pass::kForward, 1, Layer::kMaxSteps),
               engine_->kernel(Pass::kBackward, 1, Layer::kMaxSteps)} {}

LoadedModel::~LoadedModel() {
  device_.Post([model = std::move(model_), engine = std::move(engine_)]() mutable {
    engine.reset();  // Before its model.
  });
}

int64_t LoadedModel::sequences() const {
  const std::scoped_lock lock(mutex_);
  return slots_ - std::ssize(free_slots_);
}

Result<Slot> Slot::Take(std::shared_ptr<LoadedModel> loaded, Quota* quota) {
  RONDO_TRY(loaded->device_.AddSequence());
  if (quota != nullptr && ++quota->used > quota->limit) {
    --quota->used;
    loaded->device_.RemoveSequence();
    return Fail(Code::kResourceExhausted,
                "this caller has {} sequences (--max-caller-sequences); close some", quota->limit);
  }
  std::unique_lock lock(loaded->mutex_);
  std::vector<int32_t>& free = loaded->free_slots_;
  if (free.empty()) free.push_back(loaded->slots_++);
  const int32_t index = free.back();
  free.pop_back();
  lock.unlock();
  return Slot(std::move(loaded), quota, index);
}

Slot::~Slot() {
  if (!loaded_) return;
  loaded_->device_.RemoveSequence();
  if (quota_ != nullptr) --quota_->used;
  const std::scoped_lock lock(loaded_->mutex_);
  loaded_->free_slots_.push_back(index_);
}

}  // namespace rondo
