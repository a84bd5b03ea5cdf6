#include "engine/tasks/recurrence.h"

#include <array>
#include <utility>

namespace rondo::engine {
namespace {

using std::ranges::elements_of;

// In the order of a trained recurrence's last operands.
constexpr std::array kOperandWeights = {kWeightIh, kWeightHh, kBiasIh, kBiasHh};

Packing PackingOf(const StackSpec& spec, std::span<const DeviceTensor> operands) {
  const int64_t batch = operands[1].words.columns / spec.output_size();
  return Packing(std::vector(batch, operands[0].words.columns / spec.input_size / batch));
}

Matrix WeightIn(const DeviceTensor& both, const StackSpec& spec, Weight weight, int64_t way) {
  const Extent extent = spec.extent(weight);
  return both.AsMatrix(extent.columns).Rows(way * extent.rows, extent.rows);
}

}  // namespace

Resumable LayerCache::Find(Backend& backend, StackSpec spec, int64_t place,
                           std::shared_ptr<SharedLayer>& layer) {
  const std::tuple key(spec.cell, spec.input_size, spec.hidden_size, spec.directions, place);
  layer = layers_[key].lock();
  if (layer) co_return;
  Stack stack(backend, spec);
  LayerWeights zeros;
  for (const Weight weight : kWeights) zeros[weight].resize(spec.extent(weight).size());
  for (int64_t way = 0; way < spec.directions && backend.ok(); ++way)
    co_yield elements_of(stack.AddLayer(zeros));
  if (backend.ok()) layers_[key] = layer = std::make_shared<SharedLayer>(std::move(stack));
}

RecurrencePass::RecurrencePass(std::shared_ptr<SharedLayer> layer,
                               std::vector<DeviceTensor> operands, Pass last)
    : layer_(std::move(layer)),
      backend_(layer_->stack.backend()),
      spec_(layer_->stack.spec()),
      operands_(std::move(operands)),
      packing_(PackingOf(spec_, operands_)),
      pass_(layer_->stack, packing_, {last}) {}

RecurrencePass::~RecurrencePass() {
  if (layer_->user == this) layer_->user = nullptr;
}

Resumable RecurrencePass::WithWeights(Resumable work) {
  const auto claim = [&] {
    if (std::exchange(layer_->user, this) == this) return;
    for (int64_t way = 0; way < spec_.directions; ++way) {
      PerWeight<Matrix> own;
      for (const Weight weight : kOperandWeights)
        own[weight] = WeightIn(std::span(operands_).last(4)[weight], spec_, weight, way);
      layer_->stack.Replace(way, own);
    }
  };
  claim();
  for (const Pause pause : work) {
    co_yield pause;
    claim();
  }
}

State RecurrencePass::CopyState(std::span<const DeviceTensor> state,
                                std::vector<DeviceTensor>& results) const {
  const int64_t rows = spec_.directions * packing_.batch();
  std::array copies = {Matrix{.rows = rows}, Matrix{.rows = rows}};
  for (size_t index = 0; index < state.size(); ++index) {
    Buffer copy = backend_.CopyOf(state[index].AsMatrix(spec_.hidden_size), DType::kF32);
    copies[index] = copy;
    results.push_back(DeviceTensor::Of(std::move(copy)));
  }
  return {copies[0], copies[1]};
}

Resumable RecurrencePass::Forward(std::vector<DeviceTensor>& results) {
  results.resize(1);
  const State state = CopyState(std::span(operands_).subspan(1, operands_.size() - 5), results);
  co_yield elements_of(WithWeights(pass_.Forward(operands_[0].AsMatrix(spec_.input_size), state)));
  if (!backend_.ok()) co_return;
  const Matrix y = backend_.Dense(pass_.y(), DType::kF32, wide_y_);
  results[0] = {{y.data, y.type, 1, y.size()}, shared_from_this()};
}

Resumable RecurrencePass::Backward(std::span<const DeviceTensor> gradients, bool of_weights,
                                   std::vector<DeviceTensor>& results) {
  results.resize(1);
  const State state = CopyState(gradients.subspan(1), results);
  pass_.set_weight_gradients(of_weights);
  co_yield elements_of(
      WithWeights(pass_.Backward(gradients[0].AsMatrix(spec_.output_size()), state)));
  if (!backend_.ok()) co_return;
  results[0] = DeviceTensor::Of(pass_.TakeDx());
  for (const Weight weight : std::span(kOperandWeights).first(of_weights ? 4 : 0)) {
    const DeviceTensor& both = results.emplace_back(DeviceTensor::Allocate(
        backend_, graph::Type::kFloat, spec_.directions * spec_.extent(weight).size()));
    for (int64_t way = 0; way < spec_.directions; ++way)
      backend_.Copy(pass_.gradients(way)[weight], WeightIn(both, spec_, weight, way));
  }
  operands_.clear();
}

}  // namespace rondo::engine
