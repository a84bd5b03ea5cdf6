#include "client/cpp/journal.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

Journal::Part PartOf(std::optional<std::string> name, const v1::Tensor& tensor, int64_t steps) {
  std::vector<int64_t> shape(tensor.shape().begin(), tensor.shape().end());
  if (shape.empty()) shape = {1};
  shape[0] /= steps;
  return {std::move(name), tensor.type(), std::move(shape), tensor.data().size() / steps};
}

std::string_view DataOf(const v1::Chunks& chunks, const Journal::Part& part) {
  return (part.name ? chunks.named().inputs().at(*part.name) : chunks.x()).data();
}

}  // namespace

void Journal::Clear() {
  std::string().swap(bytes_);
  steps_ = 0;
  last_kind_ = nullptr;
  starts_.clear();
}

void Journal::Append(const Run& run) {
  if (std::exchange(last_kind_, run.kind) != run.kind) {
    starts_.push_back({run.kind, steps_, bytes_.size()});
  }
  steps_ += run.steps;
  bytes_ += run.bytes;
}

std::vector<Journal::Run> Journal::Runs() const {
  std::vector<Run> runs(starts_.size());
  const Start end{nullptr, steps_, bytes_.size()};
  for (size_t index = 0; index < runs.size(); ++index) {
    const Start& start = starts_[index];
    const Start& next = index + 1 < runs.size() ? starts_[index + 1] : end;
    runs[index] = {start.kind, next.step - start.step,
                   std::string_view(bytes_).substr(start.byte, next.byte - start.byte)};
  }
  return runs;
}

int64_t StepsOf(const v1::Chunks& chunks) {
  int64_t steps = 0;
  for (const int64_t length : chunks.lengths()) steps += ClampLength(length);
  return steps;
}

int64_t BytesOf(const v1::Tensor& plain,
                const google::protobuf::Map<std::string, v1::Tensor>& named) {
  int64_t bytes = std::ssize(plain.data());
  for (const auto& [name, tensor] : named) bytes += std::ssize(tensor.data());
  return bytes;
}

int64_t StepBytes(const v1::Chunks& chunks, int64_t steps) {
  return BytesOf(chunks.x(), chunks.named().inputs()) / std::max<int64_t>(steps, 1);
}

Journal::Kind KindOf(const v1::Chunks& chunks, int64_t steps) {
  if (!chunks.has_named()) return {PartOf(std::nullopt, chunks.x(), steps)};
  Journal::Kind kind;
  for (const auto& [name, tensor] : chunks.named().inputs()) {
    kind.push_back(PartOf(name, tensor, steps));
  }
  std::ranges::sort(kind);
  return kind;
}

std::string_view PackSteps(const v1::Chunks& chunks, const Journal::Kind& kind, int64_t steps,
                           std::string& room) {
  if (kind.size() == 1) return DataOf(chunks, kind[0]);
  size_t step_bytes = 0;
  for (const Journal::Part& part : kind) step_bytes += part.bytes;
  room.resize(steps * step_bytes);
  size_t first = 0;
  for (const Journal::Part& part : kind) {
    const std::string_view bytes = DataOf(chunks, part);
    for (int64_t step = 0; step < steps; ++step) {
      bytes.copy(room.data() + step * step_bytes + first, part.bytes, step * part.bytes);
    }
    first += part.bytes;
  }
  return room;
}

void UnpackSteps(const Journal::Run& run, v1::Chunks& chunks) {
  if (run.kind->empty()) chunks.mutable_named();
  const size_t step_bytes = run.bytes.size() / run.steps;
  size_t first = 0;
  for (const Journal::Part& part : *run.kind) {
    v1::Tensor& to =
        part.name ? (*chunks.mutable_named()->mutable_inputs())[*part.name] : *chunks.mutable_x();
    const int64_t earlier = to.shape().empty() ? 0 : to.shape(0);
    to.set_type(part.type);
    to.mutable_shape()->Assign(part.shape.begin(), part.shape.end());
    to.set_shape(0, earlier + run.steps * part.shape[0]);
    if (run.kind->size() == 1) {
      to.mutable_data()->append(run.bytes);
      return;
    }
    for (int64_t step = 0; step < run.steps; ++step) {
      to.mutable_data()->append(run.bytes.substr(step * step_bytes + first, part.bytes));
    }
    first += part.bytes;
  }
}

}  // namespace rondo
