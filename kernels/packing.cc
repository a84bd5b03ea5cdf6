#include "kernels/packing.h"

#include <algorithm>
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
  if (lengths.empty()) return;
  // For each length, how many sequences are longer. That is also the first rank of that length.
  std::vector<int32_t> longer(std::ranges::max(lengths) + 1);
  for (const int64_t length : lengths) ++longer[length];
  std::exclusive_scan(longer.rbegin(), longer.rend(), longer.rbegin(), 0);
  offsets_.resize(longer.size());
  std::inclusive_scan(longer.begin(), longer.end() - 1, offsets_.begin() + 1);
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence)
    ranks_[sequence] = longer[lengths[sequence]]++;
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
