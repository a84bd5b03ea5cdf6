// The matrix product on packed panels.
//
// Registers hold a tile of sums: up to six rows by as many panels as fit. The first-level cache
// holds those rows of `a`, which are read where they lie. The second holds a strip of `b`, which is
// four panels of limited depth, while every row passes over it and the next strip is fetched.
#if defined(RONDO_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_CPU_PRODUCT_INL_H
#undef RONDO_CPU_PRODUCT_INL_H
#else
#define RONDO_CPU_PRODUCT_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/quantize-inl.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::cpu::HWY_NAMESPACE {

inline constexpr int64_t kPanelWidth = 2 * kLanes;
inline constexpr int kTileRows = 6;
#if HWY_ARCH_ARM_A64
inline constexpr int kRegisters = 32;  // Its Highway is too old for HWY_REGISTERS.
#else
inline constexpr int kRegisters = HWY_REGISTERS;
#endif
inline constexpr int kTileVectors = kRegisters * 3 / 4;
inline constexpr int kStripPanels = 4;
inline constexpr int64_t kStripDepth = 512;
// With fewer rows, a strip takes no longer to multiply than to fetch.
inline constexpr int64_t kLeastRowsToFetch = 20;

// What a word of `b` holds, and how it meets `a`.
enum class Arithmetic : uint8_t {
  kF32,
  kWidened,  // Two bf16, each widened to meet an f32.
  kDot,      // Two bf16, which meet two bf16 in one instruction.
  kBytes,    // Four int8, which meet four unsigned bytes. The sums are integers.
};

// SSE2 emulates the dot product, so that every x86 machine tests that path.
inline constexpr Arithmetic kBf16Arithmetic =
    HWY_NATIVE_DOT_BF16 || HWY_TARGET == HWY_SSE2 ? Arithmetic::kDot : Arithmetic::kWidened;

// Some rows of `a` against a strip. Strides count words.
struct Strip {
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  int64_t depth;  // In words of `a`.
  const float* b;
  int64_t panel_stride;
  int64_t columns;
  const float* addend;
  int64_t addend_stride;
  float* to;
  int64_t to_stride;
  // Each row of tiles fetches its part of the next strip, by so many bytes for each word of depth.
  const float* ahead;
  int64_t ahead_bytes;
};

// Calls `body` with each index below Count, as straight-line code.
template <int Count, typename Body>
HWY_INLINE void Unrolled(const Body& body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>)
      HWY_ATTR { (body(Index), ...); }(std::make_integer_sequence<int, Count>());
}

template <Arithmetic Kind>
HWY_INLINE Vector MultiplyAdd(Vector a, Vector b, Vector sum) {
  if constexpr (Kind == Arithmetic::kDot) {
    const hn::Repartition<hwy::bfloat16_t, decltype(kTag)> halves;
    Vector odd = All(0);
    sum = hn::ReorderWidenMulAccumulate(kTag, hn::BitCast(halves, a), hn::BitCast(halves, b), sum,
                                        odd);
    return hn::RearrangeToOddPlusEven(sum, odd);
  } else if constexpr (Kind == Arithmetic::kBytes) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
    // With casts around the instruction, GCC keeps each sum in two places, and spills them.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#elif HWY_TARGET == HWY_NEON_BF16
    // Highway would take five instructions.
    asm(".arch_extension i8mm\n usdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(a.raw), "w"(b.raw));
    return sum;
#else
    const hn::Repartition<uint8_t, decltype(kTag)> unsigned_bytes;
    const hn::Repartition<int8_t, decltype(kTag)> signed_bytes;
    return hn::BitCast(kTag, hn::SumOfMulQuadAccumulate(
                                 kIntegersTag, hn::BitCast(unsigned_bytes, a),
                                 hn::BitCast(signed_bytes, b), hn::BitCast(kIntegersTag, sum)));
#endif
  } else {
    return hn::MulAdd(a, b, sum);
  }
}

// Adds a column of `a` times a row of `b` to the sums. `half` picks one of a widened word's rows.
template <Arithmetic Kind, int Rows, int Vectors>
HWY_INLINE void Accumulate(Vector (&sums)[Rows][Vectors], const Strip& strip, const float* a,
                           const float* b, int half = 0) {
  const auto left = [&](int row) HWY_ATTR { return All(a[row * strip.a_row_stride]); };
  const auto right = [&](int at) HWY_ATTR {
    const Vector words = hn::Load(kTag, b + at / 2 * strip.panel_stride + at % 2 * kLanes);
    if constexpr (Kind != Arithmetic::kWidened) return words;
    const auto bits = hn::BitCast(kBitsTag, words);
    return hn::BitCast(kTag,
                       half == 0 ? hn::ShiftLeft<16>(bits) : bits & hn::Set(kBitsTag, 0xffff0000));
  };
  // The shorter side waits in registers while the longer one passes.
  Vector held[std::min(Rows, Vectors)];
  if constexpr (Rows < Vectors) {
    Unrolled<Rows>([&](int row) HWY_ATTR { held[row] = left(row); });
    Unrolled<Vectors>([&](int at) HWY_ATTR {
      const Vector passing = right(at);
      Unrolled<Rows>([&](int row) HWY_ATTR {
        sums[row][at] = MultiplyAdd<Kind>(held[row], passing, sums[row][at]);
      });
    });
  } else {
    Unrolled<Vectors>([&](int at) HWY_ATTR { held[at] = right(at); });
    Unrolled<Rows>([&](int row) HWY_ATTR {
      const Vector passing = left(row);
      Unrolled<Vectors>([&](int at) HWY_ATTR {
        sums[row][at] = MultiplyAdd<Kind>(passing, held[at], sums[row][at]);
      });
    });
  }
}

// Stores a tile that reaches past the last column.
inline HWY_NOINLINE void StoreEdge(const Strip& strip, int64_t first, const Matrix& sums) {
  ForPlaces(sums, [&](auto at) HWY_ATTR {
    const auto place = [&](const float* data, int64_t stride) {
      return Matrix{const_cast<float*>(data) + first, DType::kF32, sums.rows, sums.columns, stride};
    };
    const Vector addend =
        strip.addend == nullptr ? All(0) : at.Get(place(strip.addend, strip.addend_stride));
    at.Put(at.Get(sums) + addend, place(strip.to, strip.to_stride));
  });
}

// The strip's columns from `first` on, in tiles of `Count` panels and then in narrower ones.
template <Arithmetic Kind, int Rows, int Count>
HWY_NOINLINE HWY_FLATTEN void MultiplyTiles(const Strip& given, int64_t first) {
  constexpr int kVectors = 2 * Count;
  constexpr int64_t kWidth = Count * kPanelWidth;
  const Strip strip = given;
  for (; first + kWidth - kPanelWidth < strip.columns; first += kWidth) {
    Vector sums[Rows][kVectors];
    const auto for_sums = [&](const auto& body) HWY_ATTR {
      Unrolled<Rows * kVectors>([&](int at) HWY_ATTR {
        body(sums[at / kVectors][at % kVectors], at / kVectors, at % kVectors * kLanes);
      });
    };
    for_sums([&](Vector& sum, int64_t row, int64_t column) HWY_ATTR {
      sum = All(0);
      if (column % 16 == 0) hwy::Prefetch(strip.to + row * strip.to_stride + first + column);
    });
    const float* a = strip.a;
    const float* b = strip.b + first / kPanelWidth * strip.panel_stride;
    if constexpr (Kind == Arithmetic::kWidened) {
      for (const float* end = a + strip.depth / 2 * 2; a != end; a += 2, b += kPanelWidth) {
        Accumulate<Kind>(sums, strip, a, b, 0);
        Accumulate<Kind>(sums, strip, a + 1, b, 1);
      }
      if (strip.depth % 2 == 1) Accumulate<Kind>(sums, strip, a, b, 0);
    } else {
      const float* end = b + strip.depth * kPanelWidth;
      auto* ahead =
          reinterpret_cast<const char*>(strip.ahead + first / kPanelWidth * strip.panel_stride);
      HWY_UNROLL(2)
      for (; b != end; a += strip.a_depth_stride, b += kPanelWidth, ahead += strip.ahead_bytes) {
        Unrolled<Rows >= kTileRows - 1 ? Count : 0>([&](int panel) HWY_ATTR {
          __builtin_prefetch(ahead + panel * strip.panel_stride * sizeof(float), 0, 2);
        });
        Accumulate<Kind>(sums, strip, a, b);
      }
    }
    if constexpr (Kind == Arithmetic::kBytes) {  // The scales follow the bytes on both sides.
      for_sums([&](Vector& sum, int64_t row, int64_t column) HWY_ATTR {
        const float* own = b + column / kPanelWidth * strip.panel_stride + column % kPanelWidth;
        const auto whole =
            hn::BitCast(kIntegersTag, sum) + hn::BitCast(kIntegersTag, hn::Load(kTag, own));
        sum = hn::ConvertTo(kTag, whole) * hn::Load(kTag, own + kPanelWidth) *
              All(a[row * strip.a_row_stride]);
      });
    }
    if (first + kWidth > strip.columns) {
      HWY_ALIGN float edge[Rows * kWidth];
      for_sums([&](Vector sum, int64_t row, int64_t column)
                   HWY_ATTR { hn::Store(sum, kTag, edge + row * kWidth + column); });
      return StoreEdge(given, first, {edge, DType::kF32, Rows, strip.columns - first, kWidth});
    }
    if (strip.addend != nullptr) {
      for_sums([&](Vector& sum, int64_t row, int64_t column) HWY_ATTR {
        sum += hn::LoadU(kTag, strip.addend + row * strip.addend_stride + first + column);
      });
    }
    for_sums([&](Vector sum, int64_t row, int64_t column) HWY_ATTR {
      hn::StoreU(sum, kTag, strip.to + row * strip.to_stride + first + column);
    });
  }
  if constexpr (Count > 1) {
    if (first < strip.columns) MultiplyTiles<Kind, Rows, Count / 2>(given, first);
  }
}

// Whether so many rows are better left to tiles below that height: a last tile of few rows would
// wait for its weights.
constexpr bool SuitLowerTiles(int64_t rows, int height, int vectors) {
  if (vectors < 16 && height <= 5) return height == 3 && rows == 4;
  const int64_t tiles = DivideUp(rows, height);
  return rows <= tiles * (height - 1) && (vectors >= 16 || rows % (height - 1) == 0);
}

// Moves the strip past `rows` rows, in tiles of `Rows` and then in lower ones.
template <Arithmetic Kind, int Rows = kTileRows>
HWY_INLINE void MultiplyRows(Strip& strip, int64_t rows) {
  constexpr int kCount = std::min<int>(std::bit_floor(0u + kTileVectors / 2 / Rows), kStripPanels);
  // Four rows of one panel are too few sums to keep the multipliers busy; two of two are enough.
  if constexpr (Rows != 4 || kCount > 1) {
    for (; rows >= Rows && !SuitLowerTiles(rows, Rows, kTileVectors); rows -= Rows) {
      MultiplyTiles<Kind, Rows, kCount>(strip, 0);
      strip.a += Rows * strip.a_row_stride;
      strip.addend += Rows * strip.addend_stride;
      strip.to += Rows * strip.to_stride;
      strip.ahead += strip.ahead_bytes * strip.depth / 4;
    }
  }
  if constexpr (Rows > 1) MultiplyRows<Kind, Rows - 1>(strip, rows);
}

// Rounds each row to pairs of bf16, with a zero after an odd count.
inline void Narrow(const Matrix& from, const Matrix& to) {
  const hn::Rebind<hwy::bfloat16_t, decltype(kTag)> halves;
  ForPlaces(from, [=](auto at) HWY_ATTR {
    auto* row = reinterpret_cast<hwy::bfloat16_t*>(to.row(at.row));
    hn::StoreU(hn::DemoteTo(halves, at.Get(from)), halves, row + at.column);
  });
}

// Where the strip at that depth and column of the product begins in `b`, or in panels like it.
inline const float* StripAt(const Product& product, const Panels& b, int64_t k, int64_t column) {
  return b.words + k * SizeOf(b.type) / 4 * kPanelWidth +
         (product.first_column + column) / kPanelWidth * b.stride;
}

// The strip after the one that ends at that depth and column, if there is one to fetch.
inline const float* StripAfter(const Product& product, int64_t k, int64_t end, int64_t column) {
  if (product.to.rows < kLeastRowsToFetch) return nullptr;
  if (column < product.to.columns) return StripAt(product, product.b, k, column);
  if (end < product.b.depth) return StripAt(product, product.b, end, 0);
  const bool alike = product.next != nullptr && product.next->stride == product.b.stride;
  return alike ? StripAt(product, *product.next, 0, 0) : nullptr;
}

// The part of a product at `depth` rows of `b`, from `k` on. `a` holds just that part.
template <Arithmetic Kind>
HWY_INLINE void MultiplySlice(const Product& product, const Matrix& a, int64_t k) {
  constexpr int64_t kStripWidth = kStripPanels * kPanelWidth;
  const Matrix& to = product.to;
  const Matrix& addend = k == 0 ? product.addend : to;
  const bool transposed = product.transpose_a;
  const int64_t end = Kind == Arithmetic::kBytes ? product.b.depth : k + kStripDepth;
  for (int64_t first = 0; first < to.columns; first += kStripWidth) {
    const float* b = StripAt(product, product.b, k, first);
    const float* next = StripAfter(product, k, end, first + kStripWidth);
    Strip strip{.a = a.row(),
                .a_row_stride = transposed ? 1 : a.stride,
                .a_depth_stride = transposed ? a.stride : 1,
                .depth = transposed ? a.rows : a.columns,
                .b = b,
                .panel_stride = product.b.stride,
                .columns = std::min(kStripWidth, to.columns - first),
                .addend = addend.data == nullptr ? nullptr : addend.row() + first,
                .addend_stride = addend.data == nullptr ? 0 : addend.stride,
                .to = to.row() + first,
                .to_stride = to.stride,
                .ahead = next == nullptr ? b : next,
                .ahead_bytes =
                    next == nullptr ? 0 : DivideUp(4 * kPanelWidth, DivideUp(to.rows, kTileRows))};
    MultiplyRows<Kind>(strip, to.rows);
  }
}

template <Arithmetic Kind>
HWY_NOINLINE void MultiplyAs(const Product& product) {
  const Matrix& a = product.a;
  for (int64_t k = 0; k < product.b.depth; k += kStripDepth) {
    const int64_t depth = std::min(kStripDepth, product.b.depth - k);
    const Matrix slice = product.transpose_a ? a.Rows(k, depth) : a.Columns(k, depth);
    if constexpr (Kind == Arithmetic::kDot) {
      constexpr int64_t kRows = int64_t{16} * kTileRows;
      constexpr int64_t kStride = OddLines(kStripDepth / 2);
      HWY_ALIGN float pairs[kRows * kStride];
      for (int64_t first = 0; first < a.rows; first += kRows) {
        const int64_t rows = std::min(kRows, a.rows - first);
        const Matrix narrow{pairs, DType::kF32, rows, DivideUp(depth, 2), kStride};
        Narrow(slice.Rows(first, rows), narrow);
        MultiplySlice<Kind>({{},
                             product.b,
                             product.first_column,
                             product.addend.Rows(first, rows),
                             product.to.Rows(first, rows),
                             false,
                             product.next},
                            narrow, k);
      }
    } else {
      MultiplySlice<Kind>(product, slice, k);
    }
  }
}

// Bytes need no slices, since a strip of them is small.
inline HWY_NOINLINE void MultiplyBytes(const Product& product) {
  MultiplySlice<Arithmetic::kBytes>(product, product.a.Columns(0, product.a.columns - 1), 0);
}

inline void Multiply(const Product& product) {
  if (product.b.type == DType::kI8) return MultiplyBytes(product);
  product.b.type == DType::kBF16 ? MultiplyAs<kBf16Arithmetic>(product)
                                 : MultiplyAs<Arithmetic::kF32>(product);
}

inline void Pack(const Matrix& from, const Panels& to, int64_t first_row) {
  float* const words = to.words + first_row * kPanelWidth;
  ForPlaces(from, [from, words, stride = to.stride](auto at) HWY_ATTR {
    float* row = words + at.column / kPanelWidth * stride + at.row * kPanelWidth;
    hn::Store(at.Get(from), kTag, row + at.column % kPanelWidth);
    if (at.column % kPanelWidth == 0 && at.column + kLanes >= from.columns) {
      hn::Store(All(0), kTag, row + kLanes);
    }
  });
}

inline void SumRows(const Matrix& from, const Matrix& to) {
  ForPlaces(to, [=](auto at) HWY_ATTR {
    Vector sum = All(0);
    for (int64_t row = 0; row < from.rows; ++row) sum += at.Get(from, row * from.stride);
    at.Put(at.Get(to) + sum, to);
  });
}

inline HWY_FLATTEN int64_t Spin(int64_t count) {
  const int64_t rounds = DivideUp(count, kTileVectors * kLanes);
  const Vector factor = All(1 / static_cast<float>(count));
  Vector sums[kTileVectors];
  Unrolled<kTileVectors>([&](int at) HWY_ATTR { sums[at] = All(static_cast<float>(at)); });
  for (int64_t round = 0; round < rounds; ++round) {
    Unrolled<kTileVectors>([&](int at)
                               HWY_ATTR { sums[at] = hn::MulAdd(sums[at], factor, factor); });
  }
  Unrolled<kTileVectors>([&](int at) HWY_ATTR { hwy::PreventElision(hn::GetLane(sums[at])); });
  return rounds * kTileVectors * kLanes;
}

}  // namespace rondo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
