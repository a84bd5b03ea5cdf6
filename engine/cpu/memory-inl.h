// Moves elements between registers and the storages of some rows.
#if defined(RONDO_ENGINE_CPU_MEMORY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_ENGINE_CPU_MEMORY_INL_H
#undef RONDO_ENGINE_CPU_MEMORY_INL_H
#else
#define RONDO_ENGINE_CPU_MEMORY_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/cpu/products-inl.h"
#include "engine/cpu/steps.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::engine::cpu::HWY_NAMESPACE {

// In registers and scratch memory, each element is `Rows` values side by side. A tile with fewer
// rows repeats its last.
template <int Rows>
class Memory {
 public:
  Memory(const Task& task, const Passes& passes) : task_(task), passes_(passes) {}

  int64_t RowAt(int64_t lane) const { return task_.first + std::min(lane, task_.count - 1); }

  // Where one lane's part of an access begins, and how far apart its elements are.
  template <typename T>
  T* Begin(const Base& base, int64_t lane = 0) const {
    int64_t offset = base.offset;
    for (size_t depth = 0; depth < base.per_pass.size(); ++depth)
      offset += base.per_pass[depth] * passes_[depth];
    if (base.kind == Storage::Kind::kScratch) {
      return reinterpret_cast<T*>(task_.scratch + base.place * Rows) + offset * Rows + lane;
    }
    if (base.kind == Storage::Kind::kConstant)
      return static_cast<T*>(const_cast<void*>(base.constant)) + offset;
    const PortMemory& port = task_.launch.ports[base.place];
    int64_t row = port.rows == nullptr ? RowAt(lane) : port.rows[RowAt(lane)];
    if (base.moves) row += passes_[0] * task_.launch.rows;
    return reinterpret_cast<T*>(static_cast<float*>(port.data) + row * port.stride) + offset;
  }
  static int64_t Spacing(const Base& base) {
    return base.kind == Storage::Kind::kScratch ? Rows : 1;
  }

  // The elements themselves, where they lie as a register would hold them. Otherwise null.
  template <typename T>
  T* InPlace(const Walk& walk, int64_t first, int64_t count, int64_t shift = 0) const {
    if (Spacing(walk) != Rows || walk.stride != 1) return nullptr;
    const int64_t run = walk.starts.size() == 1 ? 0 : first / walk.run,
                  within = first - run * walk.run;
    return within + count <= walk.run ? Begin<T>(walk) + (shift + walk.starts[run] + within) * Rows
                                      : nullptr;
  }

  template <typename T>
  void Load(const Walk& walk, int64_t first, int64_t count, T* HWY_RESTRICT to,
            int64_t shift = 0) const {
    if (Spacing(walk) == Rows) {
      const T* from = Begin<T>(walk) + shift * Rows;
      ForRuns(walk, first, count, [&](int64_t at, int64_t offset, int64_t length) HWY_ATTR {
        Move<Rows>(from + offset * Rows, walk.stride, to + at * Rows, 1, length);
      });
    } else if (walk.kind == Storage::Kind::kConstant) {
      const T* from = Begin<T>(walk) + shift;
      ForRuns(walk, first, count, [&](int64_t at, int64_t offset, int64_t length) HWY_ATTR {
        for (int64_t index = 0; index < length; ++index) {
          Fill(from[offset + index * walk.stride], to + (at + index) * Rows, Rows);
        }
      });
    } else {
      Turn</*Loads=*/true>(walk, first, count, to);
    }
  }

  template <typename T>
  void Store(const T* from, const Walk& walk, int64_t first, int64_t count) const {
    if (Spacing(walk) != Rows)
      return Turn</*Loads=*/false>(walk, first, count, const_cast<T*>(from));
    T* to = Begin<T>(walk);
    ForRuns(walk, first, count, [&](int64_t at, int64_t offset, int64_t length) HWY_ATTR {
      Move<Rows>(from + at * Rows, 1, to + offset * Rows, walk.stride, length);
    });
  }

  // Without a register in between, where that can be done.
  template <typename T>
  bool Copy(const Walk& from, const Walk& to) const {
    const bool whole = from.starts.size() == 1 || to.starts.size() == 1;
    if (Spacing(from) != Rows || Spacing(to) != Rows || (from.run != to.run && !whole))
      return false;
    const T* source = Begin<T>(from);
    T* target = Begin<T>(to);
    const int64_t run = std::min(from.run, to.run), runs = std::ssize(from.starts) * from.run / run;
    const auto start = [&](const Walk& walk, int64_t index) {
      return walk.run == run ? walk.starts[index] : index * run * walk.stride;
    };
    for (int64_t index = 0; index < runs; ++index) {
      Move<Rows>(source + start(from, index) * Rows, from.stride, target + start(to, index) * Rows,
                 to.stride, run);
    }
    return true;
  }

  template <typename T>
  static HWY_INLINE void Fill(T value, T* to, int64_t count) {
    const hn::ScalableTag<T> tag;
    constexpr int64_t kStep = hn::MaxLanes(tag);
    if (count < kStep) return void(std::fill_n(to, count, value));
    for (int64_t at = 0; at < count; at += kStep)
      hn::StoreU(hn::Set(tag, value), tag, to + std::min(at, count - kStep));
  }

 private:
  // Calls visit(place among the elements, offset, length) for each run.
  static HWY_INLINE void ForRuns(const Walk& walk, int64_t first, int64_t count,
                                 const auto& visit) {
    const int64_t run = walk.run, stride = walk.stride;
    if (run == 1) {
      const int32_t* offsets = walk.starts.data() + first;
      for (int64_t at = 0; at < count; ++at) visit(at, offsets[at], 1);
      return;
    }
    const int32_t* start = walk.starts.data() + first / run;
    for (int64_t at = 0, within = first % run; at < count; at += run - within, within = 0) {
      visit(at, *start++ + within * stride, std::min(run - within, count - at));
    }
  }

  // Strides count elements of `Width` values.
  template <int Width, typename T>
  static HWY_INLINE void Move(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                              int64_t count) {
    const hn::ScalableTag<T> tag;
    constexpr int64_t kStep = hn::MaxLanes(tag);
    if constexpr (Width > 1) {
      for (int64_t at = 0; at < count; ++at, from += from_stride * Width, to += to_stride * Width) {
        HWY_UNROLL(4)
        for (int lane = 0; lane < Width; lane += kStep)
          hn::StoreU(hn::LoadU(tag, from + lane), tag, to + lane);
      }
    } else if (count >= kStep && from_stride == 1 && to_stride == 1) {
      for (int64_t at = 0; at < count - kStep; at += kStep)
        hn::StoreU(hn::LoadU(tag, from + at), tag, to + at);
      hn::StoreU(hn::LoadU(tag, from + count - kStep), tag, to + count - kStep);
    } else if (count >= kStep && from_stride == 0 && to_stride == 1) {
      Fill(*from, to, count);
    } else {
      for (int64_t at = 0; at < count; ++at) to[at * to_stride] = from[at * from_stride];
    }
  }

  // Four values from each of four places, to four other places the other way round.
  static HWY_INLINE void Transpose(const auto& from, const auto& to) {
    const hn::Full128<float> four;
    const hn::Full128<uint64_t> two;
    const auto a = hn::LoadU(four, from(0)), b = hn::LoadU(four, from(1));
    const auto c = hn::LoadU(four, from(2)), d = hn::LoadU(four, from(3));
    const auto ab_low = hn::BitCast(two, hn::InterleaveLower(four, a, b));
    const auto ab_high = hn::BitCast(two, hn::InterleaveUpper(four, a, b));
    const auto cd_low = hn::BitCast(two, hn::InterleaveLower(four, c, d));
    const auto cd_high = hn::BitCast(two, hn::InterleaveUpper(four, c, d));
    hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, ab_low, cd_low)), four, to(0));
    hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, ab_low, cd_low)), four, to(1));
    hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, ab_high, cd_high)), four, to(2));
    hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, ab_high, cd_high)), four, to(3));
  }

  // Between a tile's register and a port, in which each row's elements lie together.
  template <bool Loads, typename T>
  HWY_NOINLINE void Turn(const Walk& walk, int64_t first, int64_t count, T* values) const {
    std::array<T*, Rows> rows;
    for (int lane = 0; lane < Rows; ++lane) rows[lane] = Begin<T>(walk, lane);
    ForRuns(walk, first, count, [&](int64_t at, int64_t offset, int64_t length) HWY_ATTR {
      int64_t index = 0;
      if constexpr (std::same_as<T, float> && Rows % 4 == 0) {
        for (; walk.stride == 1 && index + 4 <= length; index += 4) {
          for (int lane = 0; lane < Rows; lane += 4) {
            const auto in_port = [&](int row) { return rows[lane + row] + offset + index; };
            const auto in_tile = [&](int element) {
              return values + (at + index + element) * Rows + lane;
            };
            Loads ? Transpose(in_port, in_tile) : Transpose(in_tile, in_port);
          }
        }
      }
      for (; index < length; ++index) {
        T* element = values + (at + index) * Rows;
        HWY_UNROLL(8) for (int lane = 0; lane < Rows; ++lane) {
          T& stored = rows[lane][offset + index * walk.stride];
          Loads ? element[lane] = stored : stored = element[lane];
        }
      }
    });
  }

  const Task& task_;
  const Passes& passes_;
};

}  // namespace rondo::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
