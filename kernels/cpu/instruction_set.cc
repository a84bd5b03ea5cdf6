#include "kernels/cpu/instruction_set.h"

#include <sys/auxv.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <ranges>
#include <vector>

// These would add build time and no speed, or have vectors whose size is unknown until run time.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX10_2 | HWY_NEON | HWY_ALL_SVE)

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
  // Highway's own NEON adds only AES.
  std::string name = hwy::TargetName(HWY_TARGET == HWY_NEON_WITHOUT_AES ? HWY_NEON : HWY_TARGET);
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
namespace {

int64_t SupportedTargets() {
#if HWY_ARCH_ARM_A64
  // A Highway that was built with old kernel headers never finds NEON_BF16.
  constexpr uint64_t kFirst = HWCAP_AES | HWCAP_ASIMDHP | HWCAP_ASIMDDP;
  constexpr uint64_t kSecond = HWCAP2_BF16 | HWCAP2_I8MM;
  const bool has_all =
      (getauxval(AT_HWCAP) & kFirst) == kFirst && (getauxval(AT_HWCAP2) & kSecond) == kSecond;
  return HWY_NEON_WITHOUT_AES | (has_all ? HWY_NEON_BF16 : 0);
#else
  return hwy::SupportedTargets();
#endif
}

}  // namespace

std::span<const InstructionSet> InstructionSets() {
  static const auto& sets = *new std::vector([] {
    std::map<int64_t, InstructionSet> found;  // Highway's better targets have the lower bits.
#define RONDO_ADD(target, space) \
  if ((SupportedTargets() & (target)) != 0) found.emplace(target, space::Describe());
    HWY_VISIT_TARGETS(RONDO_ADD)
#undef RONDO_ADD
    return found | std::views::values | std::ranges::to<std::vector>();
  }());
  return sets;
}

}  // namespace rondo::cpu
#endif
