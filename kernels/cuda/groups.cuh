// A group of neighbouring values, which a thread loads and stores in wide accesses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace rondo::cuda {

// It lies at a multiple of its Word, which is the widest that divides it.
template <typename T, int kCount = 8>
struct Group {
  static constexpr int kSize = kCount;
  static constexpr int kBytes = sizeof(T) * kCount;
  using Word = std::conditional_t<kBytes % 16 == 0, uint4,
                                  std::conditional_t<kBytes % 8 == 0, uint2, uint32_t>>;
  static constexpr int kWords = kBytes / sizeof(Word);

  __device__ T& operator[](int index) { return at[index]; }
  __device__ const T& operator[](int index) const { return at[index]; }

  __device__ void Load(const void* from, int64_t element) {
    Word words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = reinterpret_cast<const Word*>(static_cast<const T*>(from) + element)[i];
    memcpy(at, words, sizeof(at));
  }

  // The same for what is read once, and so may soon leave the cache.
  __device__ void LoadOnce(const void* from, int64_t element) {
    static_assert(kWords == 1);
    const Word word = __ldcs(reinterpret_cast<const Word*>(static_cast<const T*>(from) + element));
    memcpy(at, &word, sizeof(at));
  }

  __device__ void Store(void* to, int64_t element) const {
    Word words[kWords];
    memcpy(words, at, sizeof(at));
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      reinterpret_cast<Word*>(static_cast<T*>(to) + element)[i] = words[i];
  }

  // By way of f32, two at a time.
  template <typename To>
  __device__ Group<To, kCount> As() const {
    Group<To, kCount> to;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (std::is_same_v<To, __half>) {
        const __half2 pair = __floats2half2_rn(at[i], at[i + 1]);
        memcpy(&to[i], &pair, sizeof(pair));
      } else if constexpr (std::is_same_v<To, __nv_bfloat16>) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(at[i], at[i + 1]);
        memcpy(&to[i], &pair, sizeof(pair));
      } else {
        to[i] = To(at[i]), to[i + 1] = To(at[i + 1]);
      }
    }
    return to;
  }

  alignas(Word) T at[kCount];
};

// The bits of the largest magnitude. As integers they keep their order, with a NaN above all.
template <typename T>
__device__ int PeakBits(const Group<T>& values) {
  int peak = 0;
#pragma unroll
  for (const float value : values.at) peak = max(peak, __float_as_int(value) & 0x7fffffff);
  return peak;
}

// Each value times the factor is within 127. Adding the constant rounds it into the lowest byte.
template <typename T>
__device__ Group<int8_t> Quantized(const Group<T>& values, float factor) {
  const auto pair = [&](int first) {
    constexpr float kRounder = 3 << 22;
    return __byte_perm(__float_as_uint(fmaf(values[first], factor, kRounder)),
                       __float_as_uint(fmaf(values[first + 1], factor, kRounder)), 0x40);
  };
  const uint2 words = {__byte_perm(pair(0), pair(2), 0x5410),
                       __byte_perm(pair(4), pair(6), 0x5410)};
  Group<int8_t> bytes;
  memcpy(bytes.at, &words, sizeof(words));
  return bytes;
}

}  // namespace rondo::cuda
