#include "kernels/stack.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <tuple>
#include <utility>

#include "kernels/layer_packer.h"
#include "kernels/turn.h"

namespace rondo {
namespace {

using std::ranges::elements_of;

// These two keep the windows short where other work waits for its turn. A step reads all the
// weights, and so takes as long as that many tokens do, however few it has.
constexpr int64_t kTokensPerStep = 8, kLeastCutBatch = 64;

// A longer sum of products of bytes could overflow 32 bits.
constexpr int64_t kMostInt8Depth = 1 << 17;

Matrix RowsOf(const Matrix& tokens, const Window& window) {
  return tokens.Rows(window.first_token(), window.tokens());
}

Status CheckSpec(const StackSpec& spec) {
  if (std::min({spec.input_size, spec.hidden_size, spec.layers}) < 1 ||
      (spec.directions != 1 && spec.directions != 2)) {
    return Invalid("a stack needs inputs, hidden units, a layer, and one or two directions");
  }
  if (spec.projection_size < 0 || (spec.projection_size > 0 && spec.cell != Cell::kLstm)) {
    return Invalid("a projection needs an LSTM and a positive size");
  }
  if (spec.precision != DType::kI8 && !ParsePrecision(Name(spec.precision))) {
    return Invalid("the precision is {}; a stack computes in f32, f16, bf16 or int8",
                   Name(spec.precision));
  }
  if (spec.precision == DType::kI8 &&
      std::max({spec.input_size, spec.hidden_size, spec.output_size()}) > kMostInt8Depth) {
    return Invalid("an int8 layer takes {} values at most; choose another precision",
                   kMostInt8Depth);
  }
  return {};
}

Status CheckLayer(const StackSpec& spec, int64_t index, const LayerWeights& weights) {
  RONDO_TRY(CheckSpec(spec));
  for (const Weight weight : kWeights) {
    const int64_t needed = spec.at(index).extent(weight).size();
    if (std::ssize(weights[weight]) != needed) {
      return Invalid("{} of layer {} has {} values; it needs {}", Name(weight),
                     index / spec.directions, weights[weight].size(), needed);
    }
  }
  return {};
}

}  // namespace

Result<Stack> Stack::Create(Backend& backend, const StackSpec& spec, const StackWeights& weights) {
  RONDO_TRY(CheckSpec(spec));
  if (std::ssize(weights) != spec.count()) {
    return Invalid("there are weights for {} layers x directions; the stack has {}", weights.size(),
                   spec.count());
  }
  Stack stack(backend, spec);
  for (const LayerWeights& layer : weights) {
    RunToEnd(stack.AddLayer(layer));
    RONDO_TRY(backend.Finish());
  }
  return stack;
}

Resumable Stack::AddLayer(const LayerWeights& weights) {
  const int64_t index = std::ssize(layers_);
  if (!backend_->Record(CheckLayer(spec_, index, weights))) co_return;
  std::unique_ptr<Layer> layer;
  if (auto* packer = dynamic_cast<LayerPacker*>(backend_)) {
    co_yield elements_of(packer->PackLayer(spec_.at(index), weights, layer));
  } else {
    backend_->Record(backend_->MakeLayer(spec_.at(index), weights).transform([&](auto made) {
      layer = std::move(made);
    }));
  }
  if (backend_->Record(backend_->Finish())) layers_.push_back(std::move(layer));
}

void Stack::Replace(int64_t index, const PerWeight<Matrix>& weights) {
  if (layers_[index]->Replace(weights)) return;
  LayerWeights values;
  for (const Weight weight : kWeights) values[weight] = backend_->DownloadFloats(weights[weight]);
  if (!backend_->ok()) return;
  backend_->Record(backend_->MakeLayer(spec_.at(index), values).transform([&](auto made) {
    if (backend_->ok()) layers_[index] = std::move(made);
  }));
}

std::string_view Stack::kernel(Pass pass, int64_t batch, int64_t steps) const {
  return layers_.front()->kernel({pass, std::max<int64_t>(batch, 1),
                                  std::clamp<int64_t>(steps, 1, Layer::kMaxSteps),
                                  spec_.directions});
}

StackPass::StackPass(const Stack& stack, const Packing& packing, const Options& options)
    : stack_(stack),
      spec_(stack.spec()),
      backend_(stack.backend()),
      packing_(packing),
      options_(options),
      outputs_(spec_.layers),
      runs_(spec_.count()) {
  CutIntoParts();
}

void StackPass::CutIntoParts() {
  const int64_t by_work = backend_.traits().window_work / spec_.parameters();
  const int64_t tokens = std::min(options_.window_tokens, by_work);
  int64_t steps = std::min(options_.window_steps, Layer::kMaxSteps), batch = packing_.batch();
  if (Turn::IsLimited()) {
    steps = std::min(steps, by_work / kTokensPerStep);
    batch = std::max(tokens, kLeastCutBatch);
  }
  for (const Window& window : packing_.Windows(steps, tokens)) {
    if (window.batch() <= batch) {
      parts_.push_back({window});
      continue;
    }
    for (int64_t rank = 0; rank < window.batch(); rank += batch) {
      const int64_t first = window.first_token(), end = std::min(rank + batch, window.batch());
      cuts_.push_back({static_cast<int32_t>(first + rank), static_cast<int32_t>(first + end)});
      parts_.push_back({Window(cuts_.back()), rank});
    }
  }
}

Resumable StackPass::Forward(Matrix x, State state) {
  const DType type = backend_.ActivationType(spec_.precision);
  if (spec_.directions == 2) reversal_ = backend_.Upload(packing_.Reversal());
  x = backend_.Dense(x, type, input_);
  for (int64_t layer = 0; layer < spec_.layers; ++layer) {
    outputs_[layer] = backend_.Allocate(type, {x.rows, spec_.output_size()});
    co_yield elements_of(ForwardLayer(layer, x, state));
    if (options_.pass == Pass::kForward) (layer == 0 ? input_ : outputs_[layer - 1]) = {};
    if (layer + 1 < spec_.layers) x = AfterDropout(layer);
  }
}

Matrix StackPass::AfterDropout(int64_t layer) {
  const Matrix& y = outputs_[layer];
  if (options_.dropout.rate == 0) return y;
  Buffer wide = backend_.CopyOf(y, DType::kF32);
  backend_.Drop(options_.dropout.At(layer), wide);
  return dropped_.emplace_back(y.type == wide.type ? std::move(wide)
                                                   : backend_.CopyOf(wide, y.type));
}

Resumable StackPass::ForwardLayer(int64_t layer, Matrix x, State state) {
  const int64_t first = layer * spec_.directions;
  const std::span runs = std::span(runs_).subspan(first, spec_.directions);
  const Matrix y = outputs_[layer];
  const bool both = runs.size() == 2;
  runs[0].x = x;
  runs[0].y = y;
  if (both) {
    runs[1].x = runs[1].own_x = Reversed(x);
    for (Run& run : runs) run.y = run.own_y = backend_.Allocate(y.type, {y.rows, spec_.h_size()});
  }
  for (const Part& part : parts_) {
    const ForwardArguments own = BeginWindow(first, part, state);
    const ForwardArguments other = both ? BeginWindow(first + 1, part, state) : own;
    if (!backend_.ok()) co_return;
    both ? stack_.layer(first).ForwardBeside(own, stack_.layer(first + 1), other)
         : stack_.layer(first).Forward(own);
    co_yield {};
  }
  if (both) {
    backend_.Copy(runs[0].y, y.Columns(0, spec_.h_size()));
    backend_.Copy(runs[1].y, y.Columns(spec_.h_size(), spec_.h_size()), {.to_rows = reversal_});
    for (Run& run : runs) std::tie(run.own_x, run.own_y) = std::pair<Buffer, Buffer>();
  }
  if (options_.pass == Pass::kForward) std::ranges::generate(runs, [] { return Run(); });
}

ForwardArguments StackPass::BeginWindow(int64_t index, const Part& part, const State& state) {
  const Window& window = part.window;
  Run& run = runs_[index];
  ForwardArguments arguments{window, RowsOf(run.x, window), RowsOf(run.y, window),
                             StateOf(state, index, part)};
  if (options_.pass == Pass::kForward) return arguments;
  Checkpoint& kept = run.checkpoints.emplace_back(backend_.CopyOf(arguments.state.h, DType::kF32),
                                                  backend_.CopyOf(arguments.state.c, DType::kF32));
  if (const int64_t bytes = stack_.layer(index).TapeBytes(window); bytes <= options_.tape_bytes) {
    options_.tape_bytes -= bytes;
    kept.tape = backend_.AllocateBytes(bytes);
    arguments.tape = kept.tape.data;
  }
  return arguments;
}

Resumable StackPass::Backward(Matrix dy, State dstate) {
  for (int64_t layer = spec_.layers - 1; layer >= 0 && backend_.ok(); --layer) {
    Buffer dx =
        backend_.Allocate(DType::kF32, {dy.rows, spec_.at(layer * spec_.directions).input_size});
    co_yield elements_of(BackwardLayer(layer, dy, dx, dstate));
    if (layer > 0) backend_.Drop(options_.dropout.At(layer - 1), dx);
    dy = dx_ = std::move(dx);
  }
}

Resumable StackPass::BackwardLayer(int64_t layer, Matrix dy, Matrix dx, State dstate) {
  const int64_t first = layer * spec_.directions;
  const std::span runs = std::span(runs_).subspan(first, spec_.directions);
  const bool both = runs.size() == 2;
  if (both) {  // To copy these again takes less than to keep them for all layers.
    const Matrix& y = outputs_[layer];
    runs[1].x = runs[1].own_x = Reversed(runs[0].x);
    runs[0].y = runs[0].own_y = backend_.CopyOf(y.Columns(0, spec_.h_size()), y.type);
    runs[1].y = runs[1].own_y = Reversed(y.Columns(spec_.h_size(), spec_.h_size()));
  }
  Buffer left_dy;
  const Matrix own_dy = backend_.Dense(dy.Columns(0, spec_.h_size()), DType::kF32, left_dy);
  const Buffer reversed_dy = both ? Reversed(dy.Columns(spec_.h_size(), spec_.h_size())) : Buffer();
  const Buffer reversed_dx =
      both ? backend_.Allocate(DType::kF32, {dx.rows, dx.columns}) : Buffer();
  for (Run& run : runs.first(options_.weight_gradients ? runs.size() : 0)) {
    run.own_gradients = backend_.Zeros({1, spec_.at(first).parameters()});
    int64_t used = 0;
    for (const Weight weight : kWeights) {
      const Extent extent = spec_.at(first).extent(weight);
      run.gradients[weight] = {run.own_gradients.Columns(used, 0).data, DType::kF32, extent.rows,
                               extent.columns};
      used += extent.size();
    }
  }
  for (const Part& part : parts_ | std::views::reverse) {
    const Window& window = part.window;
    const auto arguments = [&](int64_t index, const Matrix& from, const Matrix& to) {
      return BackwardArguments{RestoreWindow(index, window), RowsOf(from, window),
                               RowsOf(to, window), StateOf(dstate, index, part),
                               options_.weight_gradients ? &runs_[index].gradients : nullptr};
    };
    const BackwardArguments own = arguments(first, own_dy, dx);
    const BackwardArguments other = both ? arguments(first + 1, reversed_dy, reversed_dx) : own;
    if (!backend_.ok()) co_return;
    both ? stack_.layer(first).BackwardBeside(own, stack_.layer(first + 1), other)
         : stack_.layer(first).Backward(own);
    for (Run& run : runs) run.checkpoints.pop_back();
    co_yield {};
  }
  backend_.Copy(reversed_dx, dx, {.to_rows = reversal_, .add = true});
  for (Run& run : runs) std::tie(run.own_x, run.own_y) = std::pair<Buffer, Buffer>();
}

ForwardArguments StackPass::RestoreWindow(int64_t index, const Window& window) {
  Layer& layer = stack_.layer(index);
  Run& run = runs_[index];
  Checkpoint& kept = run.checkpoints.back();
  const Matrix x = RowsOf(run.x, window);
  const Matrix y = RowsOf(run.y, window);
  if (kept.tape.data == nullptr) {
    const Buffer h = backend_.CopyOf(kept.h, DType::kF32);
    const Buffer c = backend_.CopyOf(kept.c, DType::kF32);
    kept.tape = backend_.AllocateBytes(layer.TapeBytes(window));
    if (backend_.ok()) layer.Forward({window, x, y, {h, c}, kept.tape.data});
  }
  return {window, x, y, {kept.h, kept.c}, kept.tape.data};
}

State StackPass::StateOf(const State& all, int64_t index, const Part& part) const {
  return all.Rows(index * packing_.batch() + part.first_rank, part.window.batch());
}

Buffer StackPass::Reversed(const Matrix& from) {
  Buffer to = backend_.Allocate(from.type, {from.rows, from.columns});
  backend_.Copy(from, to, {.from_rows = reversal_});
  return to;
}

}  // namespace rondo
