#include "client/load/caller.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <ranges>
#include <utility>

namespace rondo::load {
namespace {

v1::Execution ExecutionOf(const auto& reply) { return reply.execution; }

Result<v1::Execution> ExecutionUnlessFailed(StreamReply&& reply) {
  if (reply.errors.empty()) return std::move(reply.execution);
  return std::unexpected(reply.errors.begin()->second);
}

// The first of its rows, in a shape that lacks the last axis.
TensorView FirstRows(const Tensor& rows, Shape shape) {
  shape.push_back(rows.shape.back());
  const int64_t bytes = Elements(shape) * SizeOf(rows.type);
  return {rows.type, std::move(shape), std::string_view(rows.bytes).substr(0, bytes)};
}

}  // namespace

Result<Caller::Values> Caller::Values::For(const Load& load, const v1::ModelInfo& model) {
  const int64_t width = load.width > 0 ? load.width : std::max(model.input_size(), model.frame());
  if (width == 0) return Invalid("the graph leaves the size of a step open; give it as --width");
  const DType type = ParsePrecision(model.precision()).value_or(DType::kF32);
  const int64_t rows = std::min(load.batch, load.sequences);
  const int64_t most_steps = std::max(load.steps + (load.longer > 0 ? 1 : 0), load.phases - 1);
  Values values{.last_step = model.last_step()};
  RONDO_ASSIGN(values.x, RandomTensor({most_steps, rows, width}, type));
  if (load.method == Method::kBackward) {
    RONDO_ASSIGN(
        values.dy,
        RandomTensor({values.last_step ? 1 : load.steps, rows, model.output_size()}, type));
  }
  return values;
}

Caller::Caller(const Client& client, const Load& load, const Values& values, int64_t index)
    : client_(client),
      load_(load),
      values_(values),
      first_(index * load.batch),
      rows_(std::min(load.batch, load.sequences - first_)),
      // So that callers do not all change at once.
      to_replace_(std::fmod(static_cast<double>(index) * std::numbers::phi, 1)),
      to_lengthen_(to_replace_) {
  if (load.sound.bytes.empty()) return;
  played_.resize(rows_);
  for (int64_t row = 0; row < rows_; ++row)
    played_[row] = (first_ + row) * load.sound.shape[0] / load.sequences * SizeOf(load.sound.type);
}

Status Caller::Open() {
  if (load_.method != Method::kStream) return {};
  StreamRequest opening;
  opening.opens.resize(rows_);
  std::iota(opening.opens.begin(), opening.opens.end(), first_);
  request_.chunks.reserve(rows_);
  int64_t steps = 0;
  for (const SequenceId id : opening.opens) {
    request_.chunks.push_back({id, static_cast<int64_t>(id) % load_.phases});
    steps += request_.chunks.back().length;
  }
  if (steps > 0) {
    opening.chunks = request_.chunks;
    opening.x = NextSteps(steps);
  }
  for (StreamRequest::Chunk& chunk : request_.chunks) chunk.length = load_.steps;
  stream_ = client_.OpenStream(load_.model, load_.stream);
  return stream_->Send(opening).and_then(ExecutionUnlessFailed).transform([](const auto&) {});
}

void Caller::ReplaceSequences() {
  request_.opens.clear();
  request_.closes.clear();
  const double share = std::min(load_.replaced * load_.interval.count(), 1.0);
  for (to_replace_ += static_cast<double>(rows_) * share; to_replace_ >= 1; --to_replace_) {
    SequenceId& id = request_.chunks[replaced_++ % rows_].id;
    request_.closes.push_back(id);
    request_.opens.push_back(id += load_.sequences);
  }
}

int64_t Caller::LengthenChunks() {
  for (; longer_ > 0; --longer_) --request_.chunks[lengthened_++ % rows_].length;
  for (to_lengthen_ += static_cast<double>(rows_) * load_.longer; to_lengthen_ >= 1; --to_lengthen_)
    ++request_.chunks[(lengthened_ + longer_++) % rows_].length;
  return rows_ * load_.steps + longer_;
}

TensorView Caller::NextSteps(int64_t steps) {
  if (played_.empty()) return FirstRows(values_.x, {steps});
  const Tensor& sound = load_.sound;
  const int64_t width = values_.x.shape.back();
  sound_.clear();
  for (auto [chunk, played] : std::views::zip(request_.chunks, played_)) {
    const size_t bytes = chunk.length * width * SizeOf(sound.type);
    if (played + bytes > sound.bytes.size()) played = 0;
    sound_.append(sound.bytes, played, bytes);
    played += bytes;
  }
  return {sound.type, {steps, width}, sound_};
}

Result<v1::Execution> Caller::Call() const {
  const Inputs inputs{.x = FirstRows(values_.x, {load_.steps, rows_}), .time_first = true};
  if (load_.method == Method::kForward)
    return client_.Forward(load_.model, inputs).transform(ExecutionOf<ForwardReply>);
  const Shape shape = values_.last_step ? Shape{rows_} : Shape{load_.steps, rows_};
  return client_.Backward(load_.model, inputs, {FirstRows(values_.dy, shape)})
      .transform(ExecutionOf<BackwardReply>);
}

void Caller::Send(Tally& tally, Clock::time_point due) {
  if (!stream_) return tally.Add(due, rows_ * load_.steps, Call());
  Stream& stream = *stream_;
  ReplaceSequences();
  const int64_t steps = LengthenChunks();
  request_.x = NextSteps(steps);
  stream.Send(request_, [&tally, due, steps](Result<StreamReply> reply) {
    tally.Add(due, steps, std::move(reply).and_then(ExecutionUnlessFailed));
  });
}

void Caller::Wait() {
  if (stream_) stream_->Wait();
}

}  // namespace rondo::load
