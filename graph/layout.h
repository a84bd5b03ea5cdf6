// Where the elements of an axis lie in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace rondo::graph {

// Maps an index to an offset. The index is read as digits, one for each mode with the last
// running fastest, and each digit counts its mode's stride. So one layout can walk a transposed,
// sliced or broadcast tensor as if it were flat. Equal maps have equal modes.
class Layout {
 public:
  struct Mode {
    int64_t size = 1, stride = 0;

    auto operator<=>(const Mode&) const = default;
  };

  Layout() = default;  // Of one element.
  Layout(int64_t size, int64_t stride) { Append({size, stride}); }

  // The layout that gives those offsets, less the first, if there is one.
  static std::optional<Layout> Fit(std::span<const int64_t> offsets);
  // One index over all of those, with the last running fastest.
  static Layout Merge(std::span<const Layout> axes);

  void Append(Mode inner);

  std::span<const Mode> modes() const { return modes_; }
  int64_t size() const;
  bool contiguous() const { return size() <= 1 || (modes_.size() == 1 && modes_[0].stride == 1); }
  // Whether every index gives zero.
  bool broadcast() const { return modes_.empty() || (modes_.size() == 1 && modes_[0].stride == 0); }
  // The size, without the modes that only repeat.
  int64_t distinct() const;
  int64_t At(int64_t index) const;
  std::vector<int64_t> Offsets() const;

  // As an outer axis and an inner one of that size, if the modes divide there. Neither is empty.
  std::optional<std::pair<Layout, Layout>> Split(int64_t inner) const;
  // Takes the axes of a tensor of this layout's indices, which begins at index `first`. Gives the
  // same axes as offsets from At(first), if layouts can say them.
  std::optional<std::vector<Layout>> Select(int64_t first, std::span<const Layout> axes) const;

  // "33:16 x 16:1".
  std::string Text() const;

  auto operator<=>(const Layout&) const = default;

 private:
  std::vector<Mode> modes_;  // None has size 1, and no two neighbours could be one.
};

}  // namespace rondo::graph
