#include "graph/layout.h"

#include <random>

namespace rondo::graph {
namespace {

Layout RandomLayout(std::mt19937& random, int64_t most_stride) {
  Layout layout;
  for (uint32_t modes = random() % 4; modes > 0; --modes) {
    layout.Append({static_cast<int64_t>(1 + random() % 6),
                   static_cast<int64_t>(random() % (most_stride + 3)) - 2});
  }
  return layout;
}

TEST(LayoutTest, NeighbouringModesThatFormOneAreMerged) {
  EXPECT_EQ(Layout::Merge(std::vector{Layout(3, 8), Layout(1, 5), Layout(4, 2)}), Layout(12, 2));
  EXPECT_EQ(Layout::Merge(std::vector{Layout(3, 1), Layout(4, 3)}).Text(), "3:1 x 4:3");
  EXPECT_EQ(Layout::Merge(std::vector{Layout(3, 1), Layout(0, 3), Layout(2, 1)}).size(), 0);
}

TEST(LayoutTest, FitFindsEveryLayoutFromItsOffsets) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const Layout layout = RandomLayout(random, 12);
    EXPECT_EQ(Layout::Fit(layout.Offsets()), layout) << layout.Text();
  }
  EXPECT_FALSE(Layout::Fit(std::vector<int64_t>{0, 1, 2, 4, 5}));
}

TEST(LayoutTest, ASelectionGivesTheOffsetsOfItsIndicesOrIsDeclined) {
  std::mt19937 random(1);
  int selected = 0, declined = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const Layout layout = RandomLayout(random, 40);
    const std::vector axes = {RandomLayout(random, 6), RandomLayout(random, 3)};
    const auto first = static_cast<int64_t>(random() % layout.size());
    std::vector<int64_t> wanted = Layout::Merge(axes).Offsets();
    if (first + std::ranges::min(wanted) < 0 || first + std::ranges::max(wanted) >= layout.size())
      continue;
    for (int64_t& index : wanted) index = layout.At(first + index) - layout.At(first);
    const std::optional<std::vector<Layout>> got = layout.Select(first, axes);
    ++(got ? selected : declined);
    EXPECT_EQ(got ? Layout::Merge(*got).Offsets() : wanted, wanted);
  }
  EXPECT_GT(selected, declined);
  EXPECT_GT(declined, 0);
}

}  // namespace
}  // namespace rondo::graph
