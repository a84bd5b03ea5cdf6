#include "files/float8.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace rondo {
namespace {

// Which codes are no finite number.
enum class Specials : uint8_t { kAsIeee, kAllOnesIsNan, kMinusZeroIsNan };

struct Float8 {
  std::string_view name;
  int mantissa_bits = 0;
  int bias = 0;
  Specials specials = Specials::kAsIeee;
};

constexpr std::array<Float8, 4> kTypes = {{{"F8_E4M3", 3, 7, Specials::kAllOnesIsNan},
                                           {"F8_E5M2", 2, 15, Specials::kAsIeee},
                                           {"F8_E4M3FNUZ", 3, 8, Specials::kMinusZeroIsNan},
                                           {"F8_E5M2FNUZ", 2, 16, Specials::kMinusZeroIsNan}}};

float ValueOf(const Float8& type, int code) {
  const int one = 1 << type.mantissa_bits;
  const int exponent = (code & 0x7F) / one, mantissa = code % one;
  const float sign = code < 0x80 ? 1 : -1;
  if (type.specials == Specials::kAsIeee && exponent == 0x7F / one)
    return mantissa == 0 ? sign * INFINITY : NAN;
  if (type.specials == Specials::kAllOnesIsNan && (code & 0x7F) == 0x7F) return NAN;
  if (type.specials == Specials::kMinusZeroIsNan && code == 0x80) return NAN;
  return sign * std::ldexp(static_cast<float>(exponent > 0 ? one + mantissa : mantissa),
                           std::max(exponent, 1) - type.bias - type.mantissa_bits);
}

}  // namespace

bool IsFloat8(std::string_view type) { return std::ranges::contains(kTypes, type, &Float8::name); }

std::string WidenFloat8(std::string_view type, std::string_view bytes) {
  const auto* found = std::ranges::find(kTypes, type, &Float8::name);
  std::array<std::array<char, 4>, 256> floats{};
  for (int code = 0; code < 256; ++code)
    floats[code] = std::bit_cast<std::array<char, 4>>(ValueOf(*found, code));
  std::string wide;
  wide.reserve(2 * bytes.size());
  for (const char code : bytes) wide.append(&floats[static_cast<uint8_t>(code)][2], 2);
  return wide;
}

}  // namespace rondo
