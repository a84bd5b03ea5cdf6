#include "server/runtime/streams/joined_calls.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <span>
#include <tuple>
#include <utility>

#include "kernels/step_arguments.h"

namespace rondo {
namespace {

// Past these, the trip to the device is a small part of a job, and its first reply would be late.
constexpr int64_t kMostSteps = 1024, kMostBytes = int64_t{2} << 20;
// A stack's quickest pass takes a few steps of each row. Leaving it pays only for many chunks, of
// rows that do not share their trip with many others already.
constexpr int64_t kFewSteps = StepArguments::kMostSteps, kManyRows = 64;
constexpr size_t kManyChunks = 32;

int64_t MostSteps(const Model& model, const Call& first, size_t waiting) {
  const bool quick = model.is_stack() && first.steps <= kFewSteps &&
                     (first.batch() >= kManyRows || waiting < kManyChunks);
  return quick ? kFewSteps : kMostSteps;
}

// In these, a shape begins with its steps.
int64_t StepBytes(DType type, const Shape& shape) {
  return std::ranges::fold_left(shape | std::views::drop(1), int64_t{SizeOf(type)},
                                std::multiplies());
}

bool HaveEqualSteps(const Shape& a, const Shape& b) {
  return std::ranges::equal(std::span(a).subspan(1), std::span(b).subspan(1));
}

Tensor WithSteps(DType type, Shape shape, int64_t steps) {
  shape[0] = steps;
  return Tensor::Zeros(type, std::move(shape));
}

// The rest of a call follows from these and from its model.
bool AreOfOneKind(const Call& a, const Call& b) {
  const auto same_input = [](const auto& one, const auto& other) {
    return one.first == other.first && one.second.type == other.second.type &&
           HaveEqualSteps(one.second.shape, other.second.shape);
  };
  return std::tie(a.by_name, a.reply_type, a.step_shapes) ==
             std::tie(b.by_name, b.reply_type, b.step_shapes) &&
         std::ranges::equal(a.inputs, b.inputs, same_input);
}

}  // namespace

JoinedCalls::JoinedCalls(const Model& model, Call first, size_t waiting, const CallLimits& limits)
    : steps_left_(std::min(MostSteps(model, first, waiting), limits.steps) - first.steps),
      bytes_left_(std::min(kMostBytes, limits.message_bytes) - first.bytes) {
  calls_.push_back(std::move(first));
}

bool JoinedCalls::Fits(const Call& call) const {
  return call.steps <= steps_left_ && call.bytes <= bytes_left_;
}

bool JoinedCalls::Add(Call call) {
  if (!Fits(call) || !AreOfOneKind(calls_.front(), call)) return false;
  steps_left_ -= call.steps;
  bytes_left_ -= call.bytes;
  calls_.push_back(std::move(call));
  return true;
}

void JoinedCalls::ForEachChunk(const auto& visit) const {
  int64_t place = 0;
  for (int64_t row = 0; row < calls_.front().batch(); ++row) {
    for (const auto [index, call] : std::views::enumerate(calls_)) {
      visit(index, call.stream_rows[row].first, place, call.lengths[row]);
      place += call.lengths[row];
    }
  }
}

Call JoinedCalls::Join() const {
  Call joined = calls_.back();
  joined.stream_rows.clear();
  joined.lengths.clear();
  joined.steps = joined.tokens = joined.bytes = 0;
  for (int64_t row = 0; row < calls_.back().batch(); ++row) {
    StreamRow own = calls_.back().stream_rows[row];
    own.first = joined.tokens;
    int64_t length = 0;
    for (const Call& call : calls_) {
      length += call.lengths[row];
      own.to = std::max(own.to, call.stream_rows[row].to);
    }
    joined.AddRow(own, length);
  }
  for (const Call& call : calls_) joined.bytes += call.bytes;
  joined.leading = {joined.tokens};
  for (Shape& shape : joined.outputs | std::views::values) shape[0] = joined.tokens;
  joined.owned = std::make_shared<NamedTensors>();
  for (auto& [port, view] : joined.inputs) {
    Tensor& whole = (*joined.owned)[port] = WithSteps(view.type, view.shape, joined.tokens);
    const int64_t bytes = StepBytes(view.type, view.shape);
    ForEachChunk([&](int64_t call, int64_t own, int64_t place, int64_t steps) {
      calls_[call].input(port)->bytes.copy(&whole.bytes[place * bytes], steps * bytes, own * bytes);
    });
    view = whole.view();
    joined.bytes += std::ssize(whole.bytes);
  }
  return joined;
}

std::vector<Outcome> JoinedCalls::Split(Outcome joined) const {
  const NamedTensors tensors = std::exchange(joined.tensors, {});
  std::string states = std::exchange(joined.states, {});
  std::vector<Outcome> outcomes(calls_.size(), joined);
  outcomes.back().states = std::move(states);
  std::vector<char*> parts(calls_.size());
  for (const auto& [name, whole] : tensors) {
    for (auto [part, outcome, call] : std::views::zip(parts, outcomes, calls_))
      part = (outcome.tensors[name] = WithSteps(whole.type, whole.shape, call.tokens)).bytes.data();
    const int64_t bytes = StepBytes(whole.type, whole.shape);
    ForEachChunk([&](int64_t call, int64_t own, int64_t place, int64_t steps) {
      whole.bytes.copy(parts[call] + own * bytes, steps * bytes, place * bytes);
    });
  }
  return outcomes;
}

}  // namespace rondo
