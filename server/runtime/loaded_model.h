// A model on one device, and the slots that its live sequences hold there.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"
#include "server/model/model.h"
#include "server/model/runner.h"
#include "server/runtime/cost_estimate.h"
#include "server/runtime/preparer.h"
#include "server/runtime/quotas.h"

namespace rondo {

class Device;

// Any thread may use it, or destroy it, but only the device's touches the runner. The device
// outlives it.
class LoadedModel {
 public:
  LoadedModel(Device& device, std::shared_ptr<const Model> model,
              std::unique_ptr<ModelRunner> runner);
  ~LoadedModel();

  Device& device() const { return device_; }
  const Model& model() const { return *model_; }
  ModelRunner& runner() const { return *runner_; }
  // For one long sequence.
  std::string_view kernel(Pass pass) const { return kernels_[std::to_underlying(pass)]; }
  int64_t sequences() const;
  // Waits for the device, which describes and times a step of so many streams.
  // A graph is first compiled for `shapes`, of its inputs. An absent one is as at load.
  Result<std::string> Explain(int64_t streams, std::span<const std::optional<Shape>> shapes,
                              const std::function<bool()>& abandoned) const;

 private:
  friend class Device;
  friend class Slot;

  Device& device_;
  std::shared_ptr<const Model> model_;
  std::unique_ptr<ModelRunner> runner_;
  std::array<std::string_view, 2> kernels_;
  std::map<size_t, CostEstimate> costs_;  // By size of job. The device's lock guards it.

  Preparer preparer_;

  mutable std::mutex mutex_;  // Guards the two below.
  int32_t slots_ = 0;         // How many have ever been in use at once.
  std::vector<int32_t> free_slots_;
};

// Where one sequence's state lives. It keeps its loaded model, and so its model, alive.
class Slot {
 public:
  // Fails at once where the device's slots, its queue or the quota, which may be null, are full.
  static Result<Slot> Take(std::shared_ptr<LoadedModel> loaded, Quota* quota);

  Slot(Slot&&) = default;
  Slot& operator=(Slot&&) = delete;
  ~Slot();

  const std::shared_ptr<LoadedModel>& loaded() const { return loaded_; }
  const Model& model() const { return loaded_->model(); }
  int32_t index() const { return index_; }

 private:
  Slot(std::shared_ptr<LoadedModel> loaded, Quota* quota, int32_t index)
      : loaded_(std::move(loaded)), quota_(quota), index_(index) {}

  std::shared_ptr<LoadedModel> loaded_;
  Quota* quota_;
  int32_t index_;
};

}  // namespace rondo
