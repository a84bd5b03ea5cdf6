// Makes the left-hand side of an int8 product.
#if defined(RONDO_CPU_QUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_CPU_QUANTIZE_INL_H
#undef RONDO_CPU_QUANTIZE_INL_H
#else
#define RONDO_CPU_QUANTIZE_INL_H
#endif

#include "kernels/cpu/panels.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::cpu::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<decltype(kTag)> kIntegersTag;
inline constexpr hn::Rebind<uint8_t, decltype(kTag)> kBytesTag;

inline HWY_FLATTEN void Quantize(const Matrix& from, const Matrix& to) {
  constexpr float kLeast = 1e-30F;  // A row of smaller values counts as zeros.
  for (int64_t row = 0; row < from.rows; ++row) {
    const Matrix values{from.row(row), DType::kF32, 1, from.columns};
    // As integers, the magnitudes keep their order, and a NaN is above them all.
    auto most = hn::Zero(kIntegersTag);
    ForPlaces(values, [&most, values](auto at) HWY_ATTR {
      most = hn::Max(most, hn::BitCast(kIntegersTag, hn::Abs(at.Get(values))));
    });
    const auto largest = hwy::BitCastScalar<float>(hn::ReduceMax(kIntegersTag, most));
    const Vector factor = All(largest > kLeast ? 127 / largest : 0);
    auto* const levels = reinterpret_cast<uint8_t*>(to.row(row));
    to.row(row)[to.columns - 2] = 0;  // Its last bytes may meet no value.
    ForPlaces(values, [=](auto at) HWY_ATTR {
      const auto level =
          hn::NearestInt(at.Get(values) * factor) + hn::Set(kIntegersTag, Panels::kZeroPoint);
      if (at.count == kLanes) {
        hn::StoreU(hn::DemoteTo(kBytesTag, level), kBytesTag, levels + at.column);
      } else {
        hn::StoreN(hn::DemoteTo(kBytesTag, level), kBytesTag, levels + at.column, at.count);
      }
    });
    to.row(row)[to.columns - 1] = largest / 127 + largest * 0;  // NaN for an infinity too.
  }
}

}  // namespace rondo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
