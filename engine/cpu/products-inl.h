// Products with packed weights. Registers hold sums of up to six scalars times two vectors. In a
// tile the scalars are weights and the vectors an input's rows; in a lone row it is the other way
// round.
#if defined(RONDO_ENGINE_CPU_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_ENGINE_CPU_PRODUCTS_INL_H
#undef RONDO_ENGINE_CPU_PRODUCTS_INL_H
#else
#define RONDO_ENGINE_CPU_PRODUCTS_INL_H
#endif

#include <algorithm>
#include <array>

#include "engine/cpu/arithmetic-inl.h"
#include "engine/cpu/routine.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::engine::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileRows = 2 * kLanes;

// Where each operand begins, and the result of the places that are wanted.
struct ProductMemory {
  std::array<const float*, graph::Product::kMostOperands> operands{};
  float* out = nullptr;
  int64_t first_place = 0, places = 0;
};

template <int Outputs>
HWY_NOINLINE void MultiplyTile(const PartialProduct& product, const ProductMemory& memory) {
  float* out = memory.out;
  for (int64_t place = memory.first_place; place < memory.first_place + memory.places; ++place) {
    const float* weights = product.for_tiles.values.get();
    for (int64_t group = 0; group < product.groups; ++group) {
      for (int64_t left = product.outputs; left > 0; left -= Outputs) {
        Vector low[Outputs], high[Outputs];
        HWY_UNROLL(6) for (int at = 0; at < Outputs; ++at) low[at] = high[at] = All(weights[at]);
        weights += Outputs;
        for (size_t index = 0; index < product.operands.size(); ++index) {
          const PartialProduct::Operand& operand = product.operands[index];
          const float* first =
              memory.operands[index] + (operand.groups[group] + operand.places[place]) * kTileRows;
          HWY_UNROLL(2) for (const int32_t offset : operand.depth) {
            const Vector x = hn::LoadU(kTag, first + offset * kTileRows);
            const Vector y = hn::LoadU(kTag, first + offset * kTileRows + kLanes);
            HWY_UNROLL(6) for (int at = 0; at < Outputs; ++at) {
              const Vector weight = All(weights[at]);
              low[at] = hn::MulAdd(weight, x, low[at]);
              high[at] = hn::MulAdd(weight, y, high[at]);
            }
            weights += Outputs;
          }
        }
        HWY_UNROLL(6) for (int at = 0; at < Outputs; ++at) {
          if (at >= left) break;
          if (product.adds) {
            low[at] += hn::LoadU(kTag, out);
            high[at] += hn::LoadU(kTag, out + kLanes);
          }
          hn::StoreU(low[at], kTag, out);
          hn::StoreU(high[at], kTag, out + kLanes);
          out += kTileRows;
        }
      }
    }
  }
}

inline void MultiplyTile(const PartialProduct& product, const ProductMemory& memory) {
  if (product.for_tiles.width == 2) return MultiplyTile<2>(product, memory);
  product.for_tiles.width == 4 ? MultiplyTile<4>(product, memory)
                               : MultiplyTile<6>(product, memory);
}

inline HWY_NOINLINE void StorePart(Vector sum, bool adds, float* to, int64_t count) {
  hn::StoreN(adds ? sum + hn::LoadN(kTag, to, count) : sum, kTag, to, count);
}

// Some consecutive places of a lone row, times some consecutive panels of a group.
template <int Places, int Panels>
HWY_NOINLINE void MultiplyBlock(const PartialProduct& product, const ProductMemory& memory,
                                int64_t group, int64_t place, int64_t panel) {
  constexpr int kVectors = 2 * Panels;
  const int64_t stride = (product.depth + 1) * kTileRows;
  const float* weights =
      product.for_rows.values.get() + (group * product.for_rows.panels + panel) * stride;
  const auto load = [&](int at) HWY_ATTR {
    return hn::Load(kTag, weights + at / 2 * stride + at % 2 * kLanes);
  };
  Vector sums[Places][kVectors];
  HWY_UNROLL(12) for (int at = 0; at < Places * kVectors; ++at) {
    sums[at / kVectors][at % kVectors] = load(at % kVectors);
  }
  for (size_t index = 0; index < product.operands.size(); ++index) {
    const PartialProduct::Operand& operand = product.operands[index];
    const float* first[Places];
    HWY_UNROLL(6) for (int row = 0; row < Places; ++row) {
      first[row] = memory.operands[index] + operand.groups[group] +
                   operand.places[memory.first_place + place + row];
    }
    for (const int64_t offset : operand.depth) {
      weights += kTileRows;
      HWY_UNROLL(6) for (int row = 0; row < Places; ++row) {
        const Vector x = All(first[row][offset]);
        HWY_UNROLL(12)
        for (int at = 0; at < kVectors; ++at)
          sums[row][at] = hn::MulAdd(x, load(at), sums[row][at]);
      }
    }
  }
  const int64_t left = product.outputs - panel * kTileRows,
                row_stride = product.groups * product.outputs;
  float* out = memory.out + place * row_stride + group * product.outputs + panel * kTileRows;
  HWY_UNROLL(12) for (int at = 0; at < Places * kVectors; ++at) {
    const int64_t column = at % kVectors * kLanes;
    float* to = out + at / kVectors * row_stride + column;
    const Vector sum = sums[at / kVectors][at % kVectors];
    if (left >= column + kLanes) {
      hn::StoreU(product.adds ? sum + hn::LoadU(kTag, to) : sum, kTag, to);
    } else if (left > column) {
      StorePart(sum, product.adds, to, left - column);
    }
  }
}

// Fewer places take more panels at once, so that enough sums are under way.
template <int Places, int Panels>
void MultiplyPanels(const PartialProduct& product, const ProductMemory& memory, int64_t group,
                    int64_t place, int64_t panel = 0) {
  for (; panel + Panels <= product.for_rows.panels; panel += Panels) {
    MultiplyBlock<Places, Panels>(product, memory, group, place, panel);
  }
  if constexpr (Panels > 1)
    MultiplyPanels<Places, Panels / 2>(product, memory, group, place, panel);
}

inline void MultiplyRow(const PartialProduct& product, const ProductMemory& memory) {
  constexpr int64_t kStrip = 48;  // The places that meet a panel while it is in the nearest cache.
  const int64_t rest = memory.places % 6, whole = memory.places - rest;
  for (int64_t group = 0; group < product.groups; ++group) {
    for (int64_t first = 0; first < whole; first += kStrip) {
      for (int64_t panel = 0; panel < product.for_rows.panels; ++panel) {
        for (int64_t place = first; place < std::min(first + kStrip, whole); place += 6) {
          MultiplyBlock<6, 1>(product, memory, group, place, panel);
        }
      }
    }
    if (rest >= 4) MultiplyPanels<4, 1>(product, memory, group, whole);
    if (rest == 3) MultiplyPanels<3, 2>(product, memory, group, whole);
    if (rest == 2) MultiplyPanels<2, 2>(product, memory, group, whole);
    if (rest % 4 == 1) MultiplyPanels<1, 6>(product, memory, group, memory.places - 1);
  }
}

}  // namespace rondo::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
