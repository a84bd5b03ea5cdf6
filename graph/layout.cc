#include "graph/layout.h"

#include <algorithm>
#include <cstdlib>

#include "base/format.h"

namespace rondo::graph {
namespace {

// Follows the digits of an index as steps are added to it, to see that none ever carries over.
class Digits {
 public:
  Digits(std::span<const Layout::Mode> modes, int64_t first) : modes_(modes) {
    places_.resize(modes.size());
    for (int64_t place = 1, at = std::ssize(modes) - 1; at >= 0; place *= modes[at--].size) {
      places_[at] = place;
    }
    for (size_t at = 0; at < modes.size(); ++at) least_.push_back(Digit(first, at));
    most_ = least_;
  }

  // Appends the offsets that a mode of indices gives.
  void Walk(Layout::Mode indices, Layout& to) {
    const int64_t step = std::abs(indices.stride), sign = indices.stride < 0 ? -1 : 1;
    for (size_t at = 1; at < modes_.size() && step > 0; ++at) {
      const int64_t lap = places_[at - 1] / step;  // The steps that go once round this digit.
      if (step % places_[at] == 0 && lap > 1 && lap * step == places_[at - 1] &&
          indices.size > lap && indices.size % lap == 0) {
        Walk({indices.size / lap, sign * places_[at - 1]}, to);
        return Walk({lap, indices.stride}, to);
      }
    }
    int64_t stride = 0;
    for (size_t at = 0; at < modes_.size(); ++at) {
      const int64_t digit = sign * Digit(step, at);
      (sign < 0 ? least_ : most_)[at] += digit * (indices.size - 1);
      stride += digit * modes_[at].stride;
    }
    to.Append({indices.size, stride});
  }

  bool carries() const {
    for (size_t at = 0; at < modes_.size(); ++at) {
      if (least_[at] < 0 || most_[at] >= modes_[at].size) return true;
    }
    return false;
  }

 private:
  int64_t Digit(int64_t index, size_t at) const { return index / places_[at] % modes_[at].size; }

  std::span<const Layout::Mode> modes_;
  std::vector<int64_t> places_, least_, most_;
};

}  // namespace

std::optional<Layout> Layout::Fit(std::span<const int64_t> offsets) {
  const int64_t count = std::ssize(offsets);
  if (count == 0) return Layout(0, 0);
  std::vector<Mode> found;  // From the inside out.
  for (int64_t block = 1; block < count; block *= found.back().size) {
    Mode mode{1, offsets[block] - offsets[0]};
    while (mode.size * block < count &&
           offsets[mode.size * block] == offsets[0] + mode.size * mode.stride) {
      ++mode.size;
    }
    if (count % (mode.size * block) != 0) return std::nullopt;
    for (int64_t index = block; index < mode.size * block; ++index) {
      if (offsets[index] != offsets[index - block] + mode.stride) return std::nullopt;
    }
    found.push_back(mode);
  }
  Layout layout;
  for (auto mode = found.rbegin(); mode != found.rend(); ++mode) layout.Append(*mode);
  return layout;
}

Layout Layout::Merge(std::span<const Layout> axes) {
  Layout merged;
  for (const Layout& axis : axes) {
    for (const Mode& mode : axis.modes_) merged.Append(mode);
  }
  return merged;
}

void Layout::Append(Mode inner) {
  if (inner.size == 0 || size() == 0) {
    modes_ = {{0, 0}};
  } else if (inner.size == 1) {
    return;
  } else if (!modes_.empty() && modes_.back().stride == inner.size * inner.stride) {
    modes_.back() = {modes_.back().size * inner.size, inner.stride};
  } else {
    modes_.push_back(inner);
  }
}

int64_t Layout::size() const {
  int64_t size = 1;
  for (const Mode& mode : modes_) size *= mode.size;
  return size;
}

int64_t Layout::distinct() const {
  int64_t size = 1;
  for (const Mode& mode : modes_) size *= mode.stride == 0 && mode.size > 0 ? 1 : mode.size;
  return size;
}

int64_t Layout::At(int64_t index) const {
  int64_t offset = 0;
  for (auto mode = modes_.rbegin(); mode != modes_.rend() && index > 0; ++mode) {
    offset += index % mode->size * mode->stride;
    index /= mode->size;
  }
  return offset;
}

std::vector<int64_t> Layout::Offsets() const {
  std::vector<int64_t> offsets(size());
  int64_t block = 1;
  for (auto mode = modes_.rbegin(); mode != modes_.rend(); block *= mode->size, ++mode) {
    for (int64_t index = block; index < block * mode->size; ++index) {
      offsets[index] = offsets[index - block] + mode->stride;
    }
  }
  return offsets;
}

std::optional<std::pair<Layout, Layout>> Layout::Split(int64_t inner) const {
  std::pair<Layout, Layout> parts;
  int64_t outer = size() / inner;
  for (const Mode& mode : modes_) {
    const int64_t taken = std::min(outer, mode.size), left = mode.size / taken;
    if (outer % taken != 0 || mode.size % taken != 0) return std::nullopt;
    parts.first.Append({taken, left * mode.stride});
    parts.second.Append({left, mode.stride});
    outer /= taken;
  }
  return parts;
}

std::optional<std::vector<Layout>> Layout::Select(int64_t first,
                                                  std::span<const Layout> axes) const {
  Digits digits(modes_, first);
  std::vector<Layout> selected(axes.size());
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    for (const Mode& mode : axes[axis].modes_) digits.Walk(mode, selected[axis]);
  }
  if (digits.carries()) return std::nullopt;
  return selected;
}

std::string Layout::Text() const {
  std::string text;
  for (const Mode& mode : modes_) {
    text += Format("{}{}:{}", text.empty() ? "" : " x ", mode.size, mode.stride);
  }
  return text.empty() ? "1" : text;
}

}  // namespace rondo::graph
