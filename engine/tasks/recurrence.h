// A recurrence whose weights are tensors, on the recurrent kernels.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "engine/tasks/device_tensor.h"
#include "kernels/stack.h"

namespace rondo::engine {

// Packed weights, which any number of passes take turns to fill with their own.
struct SharedLayer {
  Stack stack;
  const void* user = nullptr;
};

// Lets the programs of one model, at different sizes, share their layers. It belongs to the back
// end's thread.
class LayerCache {
 public:
  // Leaves null where the back end fails. `place` tells the layers of one program apart.
  Resumable Find(Backend& backend, StackSpec spec, int64_t place,
                 std::shared_ptr<SharedLayer>& layer);

 private:
  std::map<std::tuple<Cell, int64_t, int64_t, int64_t, int64_t>, std::weak_ptr<SharedLayer>>
      layers_;
};

// One way forward through a layer, and then perhaps back. Its y owns it. Its work is operations of
// the back end.
class RecurrencePass : public std::enable_shared_from_this<RecurrencePass> {
 public:
  // The operands are a trained recurrence's.
  RecurrencePass(std::shared_ptr<SharedLayer> layer, std::vector<DeviceTensor> operands, Pass last);
  RecurrencePass(const RecurrencePass&) = delete;
  RecurrencePass& operator=(const RecurrencePass&) = delete;
  ~RecurrencePass();

  // These give the results of the two kinds of node.
  Resumable Forward(std::vector<DeviceTensor>& results);
  Resumable Backward(std::span<const DeviceTensor> gradients, bool of_weights,
                     std::vector<DeviceTensor>& results);

 private:
  // Puts this pass's weights in place before each part of `work`.
  Resumable WithWeights(Resumable work);
  // Appends copies of h and any c to `results`.
  State CopyState(std::span<const DeviceTensor> state, std::vector<DeviceTensor>& results) const;

  std::shared_ptr<SharedLayer> layer_;
  Backend& backend_;
  const StackSpec& spec_;
  std::vector<DeviceTensor> operands_;
  Packing packing_;
  StackPass pass_;
  Buffer wide_y_;
};

}  // namespace rondo::engine
