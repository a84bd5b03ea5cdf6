#include "client/cpp/journal.h"

namespace rondo {

void Journal::Clear(int64_t usual_bytes) {
  bytes_.clear();
  if (std::cmp_greater(bytes_.capacity() / 2, usual_bytes)) bytes_.shrink_to_fit();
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

}  // namespace rondo
