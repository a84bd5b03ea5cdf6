#include "kernels/cpu/instruction_set.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <ranges>
#include <vector>

// These would add build time and no speed, or have vectors whose size is unknown until run time.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX10_2 | HWY_ALL_SVE)

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/instruction_set.cc"
#include <hwy/foreach_target.h>
// foreach_target.h comes first.
#include <hwy/highway.h>

#include "kernels/cpu/activations-inl.h"
#include "kernels/cpu/cells-inl.h"
#include "kernels/cpu/product-inl.h"
#include "kernels/cpu/quantize-inl.h"

namespace rondo::cpu::HWY_NAMESPACE {

InstructionSet Describe() {
  std::string name = hwy::TargetName(HWY_TARGET);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return {.name = name,
          .panel_width = kPanelWidth,
          .multiply = Multiply,
          .quantize = Quantize,
          .pack = Pack,
          .sum_rows = SumRows,
          .advance = Advance,
          .retreat = Retreat,
          .reset = Reset,
          .reset_backward = ResetBackward,
          .activate = Activate,
          .activate_backward = ActivateBackward,
          .spin = Spin};
}

}  // namespace rondo::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace rondo::cpu {

std::span<const InstructionSet> InstructionSets() {
  static const auto& sets = *new std::vector([] {
    std::map<int64_t, InstructionSet> found;  // Highway's better targets have the lower bits.
#define RONDO_ADD(target, space) \
  if ((hwy::SupportedTargets() & (target)) != 0) found.emplace(target, space::Describe());
    HWY_VISIT_TARGETS(RONDO_ADD)
#undef RONDO_ADD
    return found | std::views::values | std::ranges::to<std::vector>();
  }());
  return sets;
}

}  // namespace rondo::cpu
#endif
