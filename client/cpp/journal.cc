#include "client/cpp/journal.h"

namespace rondo {

void Journal::Reserve(size_t bytes) { bytes_.reserve(bytes); }

void Journal::Clear() {
  bytes_.clear();
  steps_ = 0;
  starts_.clear();
}

void Journal::Append(const v1::Tensor& x, int64_t steps, std::string_view bytes) {
  if (starts_.empty() || last_type_ != x.type()) {
    last_type_ = x.type();
    starts_.push_back({x.type(), {x.shape().begin(), x.shape().end()}, steps_, bytes_.size()});
  }
  steps_ += steps;
  bytes_ += bytes;
}

std::vector<v1::Tensor> Journal::Runs() const {
  std::vector<v1::Tensor> runs(starts_.size());
  const Start end{.step = steps_, .byte = bytes_.size()};
  for (size_t index = 0; index < runs.size(); ++index) {
    const Start& start = starts_[index];
    const Start& next = index + 1 < runs.size() ? starts_[index + 1] : end;
    v1::Tensor& run = runs[index];
    run.set_type(start.type);
    run.mutable_shape()->Assign(start.shape.begin(), start.shape.end());
    run.set_shape(0, next.step - start.step);
    run.set_data(bytes_.substr(start.byte, next.byte - start.byte));
  }
  return runs;
}

}  // namespace rondo
