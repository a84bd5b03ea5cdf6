#include "server/runtime/loaded_model.h"

#include <ranges>
#include <variant>

#include "server/runtime/device.h"

namespace rondo {

LoadedModel::LoadedModel(Device& device, std::shared_ptr<const Model> model,
                         std::unique_ptr<ModelRunner> runner)
    : device_(device),
      model_(std::move(model)),
      runner_(std::move(runner)),
      kernels_{runner_->kernel(Pass::kForward, 1, Layer::kMaxSteps),
               runner_->kernel(Pass::kBackward, 1, Layer::kMaxSteps)} {}

LoadedModel::~LoadedModel() {
  device_.Forget(this);
  device_.Post([model = std::move(model_), runner = std::move(runner_)]() mutable {
    runner.reset();  // Before its model.
  });
}

int64_t LoadedModel::sequences() const {
  const std::scoped_lock lock(mutex_);
  return slots_ - std::ssize(free_slots_);
}

Result<std::string> LoadedModel::Explain(int64_t streams,
                                         std::span<const std::optional<Shape>> shapes,
                                         const std::function<bool()>& abandoned) const {
  Call call = Call::WithoutSteps(*model_, {});
  if (const auto* source = std::get_if<GraphSource>(&model_->computation)) {
    for (const auto& [given, known] : std::views::zip(shapes, source->known_shapes)) {
      call.step_shapes.push_back(given.value_or(known));
    }
    if (CheckHasSequences(*model_)) call.leading = {1};  // As for a stream's step.
    RONDO_TRY(Metered([&] { return runner_->Prepare(call, abandoned); }));
  }
  // Longer than a batch's, since pauses disturb the times.
  constexpr std::chrono::milliseconds kTurn(10);
  std::string text;
  const auto explain = [&] -> Resumable {
    for (const Pause pause : runner_->Explain(call, streams, text)) {
      co_yield pause;
      if (abandoned()) break;
    }
  };
  RONDO_TRY(device_.PerformInTurns(explain, kTurn));
  if (abandoned()) return Abandoned();
  return text;
}

Result<Slot> Slot::Take(std::shared_ptr<LoadedModel> loaded, Quota* quota) {
  RONDO_TRY(loaded->device_.AddSequence(*loaded));
  if (quota != nullptr && ++quota->used > quota->limit) {
    --quota->used;
    loaded->device_.RemoveSequence();
    return Fail(Code::kResourceExhausted,
                "this caller has {} sequences (--max-caller-sequences); close some, or retry later",
                quota->limit);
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
