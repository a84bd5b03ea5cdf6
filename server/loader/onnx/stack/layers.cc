#include "server/loader/onnx/stack/layers.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace rondo::onnx::stack {
namespace {

using Order = Binding::Order;
using Over = Loop::Over;
using Role = Binding::Role;

}  // namespace

bool Layers::IsTop(const Data& data) const {
  std::vector<Part> top = top_;
  for (Part& part : top) part.last = data.parts[0].last;
  return width_ > 0 && data.parts == top;
}

void Layers::EndAtLastStep(const Data& data) {
  if (!data.parts[0].last || std::exchange(last_step_, true)) return;
  if (recurrent_layers_ == 0) Decline("takes the last step before any recurrent layer");
  config_.add_after()->set_last_step(true);
}

v1::LayerConfig& Layers::AddLayer(const Data& input) {
  if (!IsTop(input)) Decline("takes neither the outputs of the layer before nor their last step");
  EndAtLastStep(input);
  missing_bias_.clear();
  return recurrent_layers_ > 0 ? *config_.add_after() : *config_.add_before();
}

void Layers::MakeTop(Data& data) {
  top_.clear();
  for (Part& part : data.parts) {
    part = {Role::kX, ++other_parts_, part.last};
    top_.push_back({part.role, part.index});
  }
}

void Layers::CheckFeatures(const Symbol& x, int64_t axis) const {
  const int64_t parts = std::ssize(x.data().parts);
  const std::vector<std::vector<Loop>> axes = LoopsByAxis(x);
  if (axes.empty() ||
      axes[x.Axis(axis)] != Loops({{Over::kParts, {parts}}, {Over::kFeatures, {width_ / parts}}})) {
    Decline("works along another axis than that of the features");
  }
}

Symbol Layers::Embed(Symbol ids, const rondo::Tensor& table) {
  if (!AreIds(ids.data()) || ids.shape.size() == kMaxRank)
    Decline("is no embedding of the input's token ids");
  tensors_["embedding.weight"] = table;
  config_.add_before()->set_embedding("embedding");
  width_ = table.shape[1];
  Data& data = std::get<Data>(ids.elements);
  data.loops.push_back({Over::kFeatures, {width_}});
  data.loops = Loops(data.loops);
  MakeTop(data);
  ids.shape.push_back({width_});
  return ids;
}

Symbol Layers::Multiply(Symbol x, rondo::Tensor weight) {
  const std::string module = Format("linear{}", linears_++);
  AddLayer(x.data()).set_linear(module);
  CheckFeatures(x, -1);
  if (weight.shape[1] != width_) Decline("has a weight that does not fit its input");
  width_ = weight.shape[0];
  tensors_[module + ".weight"] = std::move(weight);
  missing_bias_ = module + ".bias";
  Data& data = std::get<Data>(x.elements);
  std::erase_if(data.loops, [](const Loop& loop) { return loop.over >= Over::kParts; });
  data.loops.push_back({Over::kFeatures, {width_}});
  data.loops = Loops(data.loops);
  data.parts.resize(1);
  MakeTop(data);
  x.shape.back() = {width_};
  return x;
}

Symbol Layers::AddBias(Symbol x, rondo::Tensor bias) {
  if (missing_bias_.empty() || !IsTop(x.data()) || Elements(bias.shape) != width_ ||
      (width_ > 1 && bias.shape.back() != width_) || bias.shape.size() > kMaxRank) {
    Decline("adds what is no linear layer's bias");
  }
  if (width_ > 1) CheckFeatures(x, -1);
  Data& data = std::get<Data>(x.elements);
  if (data.padded && std::ranges::any_of(bias.view().ToFloats(), [](float at) { return at != 0; }))
    Decline("changes the padding, which a native model leaves zero");
  while (x.shape.size() < bias.shape.size()) x.shape.insert(x.shape.begin(), {1});
  bias.shape = {width_};
  tensors_[std::exchange(missing_bias_, {})] = std::move(bias);
  MakeTop(data);
  return x;
}

Symbol Layers::Activate(Symbol x, const std::string& activation) {
  AddLayer(x.data()).set_activation(activation);
  if (x.data().padded && activation != "relu" && activation != "tanh")
    Decline("changes the padding, which a native model leaves zero");
  MakeTop(std::get<Data>(x.elements));
  return x;
}

bool Layers::IsPadded(const std::optional<Symbol>& lengths) const {
  if (!lengths) return false;
  const auto* data = std::get_if<Data>(&lengths->elements);
  if (lengths->shape != Sizes{batch_} ||
      (data != nullptr ? data->parts != std::vector<Part>{{Role::kLengths}}
                       : lengths->uniform() != steps_)) {
    Decline("has lengths that are neither an input nor the number of steps");
  }
  return data != nullptr && steps_ != Size{1};
}

// Of the recurrent layer that is being added.
Symbol Layers::State(Role role) const {
  const Size directions{kind_.directions}, hidden{kind_.hidden};
  Data data{.loops = Loops(
                {{Over::kParts, directions}, {Over::kBatch, batch_}, {Over::kFeatures, hidden}})};
  for (int64_t direction = 0; direction < kind_.directions; ++direction)
    data.parts.push_back({role, recurrent_layers_ * kind_.directions + direction});
  return {{directions, batch_, hidden}, data};
}

void Layers::CheckState(const std::optional<Symbol>& given, Role role) const {
  if (!given) return;
  const Symbol own = State(role);
  const auto* data = std::get_if<Data>(&given->elements);
  if (data == nullptr && given->uniform() != Size{0})
    Decline("has a first state that is neither an input nor zero");
  if (given->shape != own.shape ||
      (data != nullptr && (data->parts != own.data().parts || data->loops != own.data().loops))) {
    Decline("has a first state with a layout of its own");
  }
}

std::vector<Symbol> Layers::Recur(const CellKind& kind, const RecurrentInputs& inputs,
                                  const CellWeights& weights) {
  const Loop steps{Over::kSteps, steps_}, batch{Over::kBatch, batch_};
  const int64_t parts = std::ssize(top_);
  const Data& x = inputs.x.data();
  if (!config_.after().empty()) Decline("is parted from the recurrent layer before by others");
  if (x.parts != top_ || inputs.x.shape != Sizes{steps_, batch_, {width_}} ||
      x.loops !=
          Loops({steps, batch, {Over::kParts, {parts}}, {Over::kFeatures, {width_ / parts}}})) {
    Decline("does not take the steps and the batch of the input as they are");
  }
  const bool padded = IsPadded(inputs.lengths);
  if (recurrent_layers_ > 0 && (kind != kind_ || padded != padded_))
    Decline("differs from the layer before in kind, size or lengths");
  AddCellWeights(kind, recurrent_layers_, width_, weights, tensors_);
  kind_ = kind;
  has_bias_ |= weights.b != nullptr;
  padded_ = padded;
  config_.mutable_recurrent()->set_activation(kind.activation);
  config_.mutable_recurrent()->set_reset_before(kind.reset_before);
  CheckState(inputs.h, Role::kH0);
  CheckState(inputs.c, Role::kC0);

  Symbol y = State(Role::kY), hn = State(Role::kHn);
  top_ = y.data().parts;
  // With one step or one direction, the last h is also y's last step, and so has that name.
  if (steps_ == Size{1}) {
    hn = y;
  } else if (kind.directions == 1) {
    std::get<Data>(hn.elements).parts = {{Role::kY, recurrent_layers_, true}};
  }
  Data& data = std::get<Data>(y.elements);
  if (steps_ != Size{1}) data.loops.insert(data.loops.begin(), steps);
  data.padded = padded;
  y.shape.insert(y.shape.begin(), steps_);
  std::vector<Symbol> outputs = {y, hn};
  if (kind.op == "LSTM") outputs.push_back(State(Role::kCn));
  width_ = kind.directions * kind.hidden;
  missing_bias_.clear();
  ++recurrent_layers_;
  return outputs;
}

bool Layers::BindState(const Data& data, Binding& binding) const {
  const Part first = data.parts[0];
  const bool hn =
      first.role == Role::kHn ||
      (first.role == Role::kY && (steps_ == Size{1} || (first.last && kind_.directions == 1)));
  if (!hn && first.role != Role::kCn) return false;
  const int64_t count = std::ssize(data.parts);
  for (int64_t index = 0; index < count; ++index) {
    if (data.parts[index] != Part{first.role, first.index + index, first.last}) return false;
  }
  const Loop parts{Over::kParts, {count}}, batch{Over::kBatch, batch_};
  const Loop features{Over::kFeatures, {kind_.hidden}};
  const bool native = data.loops == Loops({parts, batch, features});
  if (!native && data.loops != Loops({batch, parts, features})) return false;
  binding.role = hn ? Role::kHn : Role::kCn;
  binding.order = native ? Order::kNative : Order::kBatchFirst;
  binding.first = first.index;
  binding.count = count;
  return true;
}

void Layers::BindY(const Data& data, Binding& binding) {
  const int64_t count = std::ssize(data.parts);
  const Loop steps{Over::kSteps, data.parts[0].last ? Size{1} : steps_};
  const Loop batch{Over::kBatch, batch_}, parts{Over::kParts, {count}};
  const Loop features{Over::kFeatures, {width_ / count}};
  EndAtLastStep(data);
  every_step_ |= !data.parts[0].last;
  if (every_step_ && last_step_) Decline("comes beside another with more or fewer steps");
  binding.role = Role::kY;
  if (data.loops == Loops({steps, batch, parts, features})) {
    binding.order = Order::kNative;
  } else if (data.loops == Loops({batch, steps, parts, features})) {
    binding.order = Order::kBatchFirst;
  } else if (!last_step_ && data.loops == Loops({steps, parts, batch, features})) {
    binding.order = Order::kDirectionsFirst;
  } else {
    Decline("has a layout that a native model does not give");
  }
}

Binding Layers::Bind(const std::string& name, const Symbol& output) {
  Binding binding{.name = name};
  for (const Size size : output.shape)
    binding.sizes.push_back({size.factor, size.steps, size.batch});
  if (BindState(output.data(), binding)) return binding;
  if (!IsTop(output.data())) Decline("is neither the last layer's outputs nor a last state");
  BindY(output.data(), binding);
  return binding;
}

NamedTensors Layers::TakeTensors() {
  if (!has_bias_)
    std::erase_if(tensors_, [](auto& at) { return at.first.starts_with("rnn.bias"); });
  return std::move(tensors_);
}

}  // namespace rondo::onnx::stack
