#include "client/cpp/sequence_batch.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

using Action = SequenceRequest::Action;

// What a request counts as in a message, besides its tensors.
constexpr int64_t kRequestBytes = 256;
// Past any server's limit, and far from overflow.
constexpr int64_t kMostRows = int64_t{1} << 40;

// A scalar gets one row.
Result<Tensor> Copy(std::string_view name, const TensorView& view) {
  RONDO_TRY(CheckSize(name, view.type, view.shape, view.bytes.size()));
  if (!view.shape.empty() && view.shape[0] > kMostRows)
    return Invalid("{} has shape {}, which no server takes", name, ShapeText(view.shape));
  return Tensor{view.type, view.shape.empty() ? Shape{1} : view.shape, std::string(view.bytes)};
}

void AppendLayout(const Tensor& tensor, int64_t rows, std::string& layout) {
  const auto append = [&](int64_t number) { layout += std::to_string(number) + ' '; };
  append(std::to_underlying(tensor.type));
  append(std::ssize(tensor.shape));
  append(rows);
  for (const int64_t size : tensor.shape | std::views::drop(1)) append(size);
}

void Append(const Tensor& part, Tensor& joined) {
  if (joined.shape.empty()) {
    joined = part;
    return;
  }
  joined.shape[0] += part.shape[0];
  joined.bytes += part.bytes;
}

int64_t Sum(const std::vector<int64_t>& counts) {
  return std::ranges::fold_left(counts, int64_t{0}, std::plus());
}

// Into a part for each chunk.
Result<std::vector<Tensor>> SplitRows(const Tensor& whole, const std::vector<int64_t>& frames,
                                      const std::vector<int64_t>& steps) {
  if (steps.size() == 1) return std::vector{whole};
  const int64_t rows = whole.shape.empty() ? -1 : whole.shape[0];
  std::vector<int64_t> counts = frames.empty() ? steps : frames;
  // A last step, or several rows for a step.
  if (frames.empty() && Sum(counts) != rows) std::ranges::fill(counts, 1);
  const int64_t each = rows / std::max<int64_t>(Sum(counts), 1);
  if (counts.size() != steps.size() || std::ranges::min(counts) < 0 || each * Sum(counts) != rows) {
    return Fail(Code::kInternal, "an output of shape {} does not split into {} chunks",
                ShapeText(whole.shape), steps.size());
  }
  const int64_t row_bytes = std::ssize(whole.bytes) / std::max<int64_t>(rows, 1);
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const int64_t count : counts) {
    const int64_t own = count * each;
    parts.emplace_back(whole.type, whole.shape,
                       whole.bytes.substr(first * row_bytes, own * row_bytes));
    parts.back().shape[0] = own;
    first += own;
  }
  return parts;
}

Result<std::vector<SequenceReply>> SplitOutputs(const StreamReply& reply,
                                                const std::vector<int64_t>& steps) {
  std::vector<SequenceReply> own(steps.size());
  if (reply.y) {
    RONDO_ASSIGN(std::vector<Tensor> parts, SplitRows(*reply.y, reply.frames, steps));
    for (size_t index = 0; index < own.size(); ++index) own[index].y = std::move(parts[index]);
  }
  for (const auto& [name, tensor] : reply.outputs) {
    const auto rows = reply.rows.find(name);
    RONDO_ASSIGN(std::vector<Tensor> parts,
                 SplitRows(tensor, rows == reply.rows.end() ? reply.frames : rows->second, steps));
    for (size_t index = 0; index < own.size(); ++index)
      own[index].outputs[name] = std::move(parts[index]);
  }
  return own;
}

}  // namespace

Status SequenceRequest::SetX(const TensorView& given) {
  if (given.shape.empty()) return Invalid("x has shape []; it needs to begin with its steps");
  RONDO_ASSIGN(Tensor own, Copy("x", given));
  steps = own.shape[0];
  bytes = std::ssize(own.bytes);
  layout = "x";
  AppendLayout(own, std::min<int64_t>(steps, 1), layout);
  x = std::move(own);
  return {};
}

Status SequenceRequest::SetNamed(const NamedViews& given, int64_t count) {
  if (count < 1 || count > kMostRows)
    return Invalid("a chunk by names has {} steps; it needs one at least", count);
  steps = count;
  layout = std::to_string(steps);
  for (const auto& [name, view] : given) {
    RONDO_ASSIGN(Tensor own, Copy(Quoted(name), view));
    if (own.shape[0] % steps != 0) {
      return Invalid("{} has shape {}; its first size needs to be a multiple of {}, the steps",
                     Quoted(name), ShapeText(view.shape), steps);
    }
    layout += Format(" {}:{}", name.size(), name);
    AppendLayout(own, own.shape[0], layout);
    bytes += std::ssize(own.bytes);
    named[name] = std::move(own);
  }
  return {};
}

std::vector<SequenceBatch> SequenceBatch::Make(std::vector<SequenceRequest> requests,
                                               int64_t most_bytes) {
  std::vector<SequenceBatch> batches;
  std::map<std::tuple<Action, int64_t, std::string, std::string>, size_t, std::less<>> filling;
  for (SequenceRequest& request : requests) {
    const auto key =
        std::tie(request.action, request.most_shared, request.record->version, request.layout);
    const int64_t size = kRequestBytes + request.bytes;
    const auto found = filling.find(key);
    const bool fits = found != filling.end() && batches[found->second].bytes + size <= most_bytes &&
                      std::ssize(batches[found->second].requests) < request.most_shared;
    if (!fits && size <= most_bytes) filling[key] = batches.size();
    SequenceBatch& batch = fits ? batches[found->second] : batches.emplace_back();
    batch.bytes += size;
    batch.requests.push_back(std::move(request));
  }
  return batches;
}

StreamRequest SequenceBatch::Message(NamedTensors& joined) const {
  const SequenceRequest& first = requests.front();
  StreamRequest message;
  std::vector<SequenceId> ids;
  for (const SequenceRequest& request : requests) {
    const SequenceId id = ids.emplace_back(request.record->id);
    const bool flushes = request.action == Action::kFinish && request.record->has_tail;
    if (request.action == Action::kFeed || flushes) message.chunks.push_back({id, request.steps});
    if (request.reset) message.resets.push_back(id);
    if (request.x) Append(*request.x, joined["x"]);
    for (const auto& [name, tensor] : request.named) Append(tensor, joined[name]);
  }
  NamedViews views;
  for (const auto& [name, tensor] : joined) views[name] = tensor.view();
  if (first.action == Action::kClose) {
    message.closes = ids;
  } else if (first.action == Action::kFinish) {
    message.closes = ids;
    if (!views.empty()) message.inputs = views;
  } else if (first.action == Action::kExport) {
    message.exports = ids;
  } else if (first.x) {
    message.x = views["x"];
  } else if (first.action == Action::kFeed) {
    message.inputs = views;
  } else if (first.start != nullptr && first.start->snapshot) {
    message.imports[ids[0]] = first.start->snapshot.value_or(v1::Snapshot());
    message.exports = ids;
  } else {
    message.opens = message.exports = ids;  // A snapshot tells the version.
    message.first_inputs = views;
    if (first.start != nullptr) {
      message.h0 = first.start->h0;
      message.c0 = first.start->c0;
    }
  }
  return message;
}

std::vector<Result<SequenceReply>> SequenceBatch::Split(Result<StreamReply> reply) const {
  std::vector<int64_t> steps;
  steps.reserve(requests.size());
  for (const SequenceRequest& request : requests) steps.push_back(request.steps);
  Result<std::vector<SequenceReply>> parts =
      reply ? SplitOutputs(*reply, steps) : std::unexpected(reply.error());
  std::vector<Result<SequenceReply>> results;
  for (size_t index = 0; index < requests.size(); ++index) {
    const SequenceId id = requests[index].record->id;
    if (!parts || reply->errors.contains(id)) {
      results.emplace_back(std::unexpect, parts ? reply->errors[id] : parts.error());
      continue;
    }
    SequenceReply& own = (*parts)[index];
    if (auto taken = reply->snapshots.extract(id)) own.snapshot = std::move(taken.mapped());
    results.emplace_back(std::move(own));
  }
  return results;
}

}  // namespace rondo
