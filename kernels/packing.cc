#include "kernels/packing.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace rondo {

std::vector<int32_t> Window::Lengths() const {
  std::vector<int32_t> lengths(batch());
  int32_t length = static_cast<int32_t>(steps());
  for (int64_t rank = 0; rank < batch(); ++rank) {
    while (batch(length - 1) <= rank) --length;
    lengths[rank] = length;
  }
  return lengths;
}

Packing::Packing(std::span<const int64_t> lengths)
    : lengths_(lengths.begin(), lengths.end()), ranks_(lengths.size()), offsets_{0} {
  std::vector<int32_t> order(lengths.size());
  std::ranges::iota(order, 0);
  if (!std::ranges::is_sorted(lengths, std::greater())) {
    std::ranges::stable_sort(order, std::greater(), [&](int32_t at) { return lengths[at]; });
  }
  for (int32_t rank = 0; rank < batch(); ++rank) ranks_[order[rank]] = rank;
  for (auto running = static_cast<int32_t>(batch()); running > 0; --running) {
    while (steps() < lengths[order[running - 1]]) offsets_.push_back(offsets_.back() + running);
  }
}

std::vector<int32_t> Packing::Reversal() const {
  std::vector<int32_t> mirror(tokens());
  for (int64_t sequence = 0; sequence < batch(); ++sequence) {
    const int64_t last = length(sequence) - 1;
    for (int64_t step = 0; step <= last; ++step) {
      mirror[token(sequence, step)] = static_cast<int32_t>(token(sequence, last - step));
    }
  }
  return mirror;
}

std::vector<Window> Packing::Windows(int64_t max_steps, int64_t max_tokens) const {
  std::vector<Window> windows;
  for (int64_t first = 0, end = 0; first < steps(); first = end) {
    end = first + 1;
    while (end < std::min(steps(), first + max_steps) &&
           offsets_[end + 1] - offsets_[first] <= max_tokens) {
      ++end;
    }
    windows.emplace_back(std::span(offsets_).subspan(first, end - first + 1));
  }
  return windows;
}

}  // namespace rondo
