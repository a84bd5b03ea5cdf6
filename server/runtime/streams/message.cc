#include "server/runtime/streams/message.h"

#include <ranges>

#include "base/text.h"

namespace rondo {
namespace {

// `count` is of steps or of sequences, and is what `meaning` says.
Status CheckJoined(const NamedViews& tensors, int64_t count, std::string_view meaning) {
  for (const auto& [name, tensor] : tensors) {
    if ((tensor.shape.empty() ? 1 : tensor.shape[0]) % count == 0) continue;
    return Invalid("{} has shape {}; its first size needs to be a multiple of {}, {}", Quoted(name),
                   ShapeText(tensor.shape), count, meaning);
  }
  return {};
}

Status CheckOpens(const StreamMessage& message) {
  const bool by_name = !message.first_inputs.empty(), plain = message.h0 || message.c0;
  if (!by_name && !plain) return {};
  if (message.opens.empty()) return Invalid("the opens have a state, but no ids");
  if (by_name && plain) {
    return Invalid("the opens have both h0 or c0 and inputs by name; send one kind");
  }
  return CheckJoined(message.first_inputs, std::ssize(message.opens), "the number of opens");
}

Status CheckLengths(const StreamMessage& message, const CallLimits& limits) {
  for (const auto [index, length] : std::views::enumerate(message.lengths)) {
    if (length < 0) return Invalid("lengths[{}] is {}; it cannot be negative", index, length);
    if (length == 0 && message.inputs) {
      return Invalid("lengths[{}] is 0; a chunk by names needs one step at least", index);
    }
    if (length > limits.steps) {
      return Fail(Code::kResourceExhausted, "a chunk has {} steps; the limit is {} (--max-steps)",
                  length, limits.steps);
    }
  }
  return {};
}

Status CheckChunks(const StreamMessage& message, const CallLimits& limits) {
  const size_t count = message.chunks.size();
  if (message.positions.size() != count || message.lengths.size() != count) {
    return Invalid("the chunks have {} ids, {} positions and {} lengths; each needs one of each",
                   count, message.positions.size(), message.lengths.size());
  }
  RONDO_TRY(CheckLengths(message, limits));
  const int64_t steps = message.steps();
  if (message.inputs) {
    if (message.x) return Invalid("the chunks have both x and inputs by name; send one kind");
    if (count == 0) return Invalid("the chunks have inputs by name, but no ids");
    return CheckJoined(*message.inputs, steps, "the sum of the chunks' lengths");
  }
  if (!message.x) return count == 0 ? Status() : Invalid("the chunks have no x");
  if (!message.x->shape.empty() && message.x->shape[0] == steps) return {};
  return Invalid("x has shape {}; it needs to begin with {}, the sum of the chunks' lengths",
                 ShapeText(message.x->shape), steps);
}

}  // namespace

Status StreamMessage::Check(const CallLimits& limits) const {
  RONDO_TRY(readable);
  const size_t most = std::max({opens.size(), imports.size(), forks.size(), resets.size(),
                                chunks.size(), exports.size(), closes.size()});
  if (std::cmp_greater(most, limits.batch)) {
    return Fail(Code::kResourceExhausted,
                "a list in the message has {} sequences; the limit is {} (--max-batch)", most,
                limits.batch);
  }
  if (forks.size() != parents.size()) {
    return Invalid("the forks have {} ids and {} parents; each needs one of each", forks.size(),
                   parents.size());
  }
  RONDO_TRY(CheckOpens(*this));
  return CheckChunks(*this, limits);
}

}  // namespace rondo
