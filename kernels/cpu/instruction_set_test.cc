// The edges at which processors' instructions differ, and the kernels must not.
#include "kernels/cpu/instruction_set.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/auxv.h>

#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

namespace rondo::cpu {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::FloatNear;
using ::testing::IsNan;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kDepth = 1001;

Matrix RowOf(std::vector<float>& values) {
  return {values.data(), DType::kF32, 1, std::ssize(values), std::ssize(values)};
}

float DotInInt8(const InstructionSet& set, std::vector<float> x, std::vector<float> weights) {
  Panels panels{nullptr, DType::kI8, kDepth, 1, set.panel_width};
  alignas(kCacheLine) std::array<float, 16 * kDepth> words{};
  EXPECT_LE(panels.size(), std::ssize(words));
  panels.words = words.data();
  PackWeights(RowOf(weights), /*transpose=*/true, panels);
  std::vector<float> bytes(QuantizedWords(kDepth)), sum(1);
  set.quantize(RowOf(x), RowOf(bytes));
  set.multiply({.a = RowOf(bytes), .b = panels, .to = RowOf(sum)});
  return sum[0];
}

std::vector<float> Activated(const InstructionSet& set, Activation activation,
                             std::vector<float> values) {
  set.activate(activation, RowOf(values));
  return values;
}

TEST(InstructionSetTest, ThoseOfThisProcessorAreFound) {
  std::vector<std::string> names;
  names.reserve(InstructionSets().size());
  for (const InstructionSet& set : InstructionSets()) names.push_back(set.name);
#ifdef __aarch64__
  if ((getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0) {
    EXPECT_THAT(names, ElementsAre("neon_bf16", "neon"));
  } else {
    EXPECT_THAT(names, ElementsAre("neon"));
  }
#else
  EXPECT_EQ(names.back(), "sse2");
#endif
}

TEST(InstructionSetTest, TheLargestBytesOfEitherSignAreSummedExactly) {
  for (const InstructionSet& set : InstructionSets()) {
    for (const float x : {127.0F, -127.0F}) {
      for (const float weight : {127.0F, -127.0F}) {
        EXPECT_EQ(DotInInt8(set, std::vector(kDepth, x), std::vector(kDepth, weight)),
                  x * weight * kDepth)
            << set.name;
      }
    }
  }
}

TEST(InstructionSetTest, AnInt8ProductOfWhatIsNotFiniteIsNan) {
  for (const InstructionSet& set : InstructionSets()) {
    for (const float odd : {kNan, -kNan, kInfinity, -kInfinity}) {
      for (const int64_t place : {int64_t{0}, kDepth - 1}) {
        std::vector x(kDepth, 1.0F);
        x[place] = odd;
        EXPECT_THAT(DotInInt8(set, x, std::vector(kDepth, 1.0F)), IsNan()) << set.name;
      }
    }
  }
}

TEST(InstructionSetTest, ActivationsKeepANanAndReachTheirLimits) {
  for (const InstructionSet& set : InstructionSets()) {
    SCOPED_TRACE(set.name);
    for (const Activation activation : {Activation::kTanh, Activation::kSigmoid, Activation::kRelu})
      EXPECT_THAT(Activated(set, activation, {kNan, -kNan}), Each(IsNan()));
    EXPECT_THAT(Activated(set, Activation::kTanh, {-kInfinity, kInfinity}), ElementsAre(-1, 1));
    EXPECT_THAT(Activated(set, Activation::kSigmoid, {-kInfinity, kInfinity}),
                ElementsAre(FloatNear(0, 1e-37F), FloatEq(1)));
    EXPECT_THAT(Activated(set, Activation::kSoftmax, {-kInfinity, 0}), ElementsAre(0, FloatEq(1)));
  }
}

}  // namespace
}  // namespace rondo::cpu
