// A warp's patch of the recurrent weights times a tile of the operand.
//
// A product is made from the patch's first row and depth in the whole matrix, outside which the
// weights are zero. Multiply takes the addresses of the operand at the patch's depth and of the
// sums at its row, each plus the product's own offset for the lane.
// MultiplyFew does the same without a loop, for up to kFew columns.
#pragma once

#include <cfloat>

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/ptx.cuh"

namespace rondo::cuda {

// On the tensor cores, 8 columns at a time. Columns past the last read whatever follows, and are
// not stored.
template <typename Derived>
class TensorProduct {
 public:
  static constexpr int kFew = 8;

  __device__ explicit TensorProduct(const Geometry& at)
      : columns_(ptx::Kept(at.columns)),
        packet_bytes_(ptx::Kept(at.column_stride * kPacketBytes)),
        column_bytes_(ptx::Kept(at.row_stride * 4)) {}

  __device__ int operand_offset() const {
    return lane() / 8 * packet_bytes_ + lane() % 8 * kPacketBytes;
  }
  __device__ int sums_offset() const { return lane() % 4 * 2 * column_bytes_ + lane() / 4 * 8; }

  __device__ void Multiply(ptx::Shared operand, ptx::Shared sums) const {
    int left = columns_;
#pragma unroll 1
    do {
      static_cast<const Derived*>(this)->MultiplyFew(operand, sums, left);
      operand += kFew * kPacketBytes;
      sums += kFew * column_bytes_;
    } while ((left -= kFew) > 0);
  }

 protected:
  __device__ static int lane() { return threadIdx.x % kWarp; }

  __device__ uint4 FourPackets(ptx::Shared operand, int first) const {
    return ptx::LoadMatrices(operand + first * packet_bytes_);
  }

  // Adds up the chains. A lane's two rows of a fragment stand for neighbours.
  template <int kChains, int kDown>
  __device__ void Store(const float (&d)[kChains][kDown][4], ptx::Shared sums, int count) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        float2 pair = {d[0][m][side], d[0][m][side + 2]};
#pragma unroll
        for (int chain = 1; chain < kChains; ++chain)
          pair.x += d[chain][m][side], pair.y += d[chain][m][side + 2];
        if (lane() % 4 * 2 + side < count)
          ptx::At<float2>(sums + side * column_bytes_ + m * 16 * 4) = pair;
      }
    }
  }

 private:
  const int columns_, packet_bytes_, column_bytes_;
};

template <typename Element, int kRows, int kDepth>
class NarrowProduct : public TensorProduct<NarrowProduct<Element, kRows, kDepth>> {
  using Base = TensorProduct<NarrowProduct>;
  using Base::lane;

 public:
  __device__ NarrowProduct(const void* weights, const Problem& problem, int row, int depth,
                           const Geometry& at)
      : Base(at),
        shared_(ptx::SharedMemory() + SharedLayout(at).weights +
                (threadIdx.x / kWarp * kDown * kShared * kWarp + lane()) * sizeof(uint4)) {
    const int across = (problem.depth() + 15) / 16;
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int k = 0; k < kAcross; ++k) {
        const bool inside = row + m * 16 < problem.rows() && depth / 16 + k < across;
        const int fragment = (row / 16 + m) * across + depth / 16 + k;
        const uint4* from = static_cast<const uint4*>(weights) + fragment * kWarp + lane();
        Weights(*this, m, k) = inside ? __ldg(from) : uint4{};
      }
    }
  }

  __device__ void MultiplyFew(ptx::Shared operand, ptx::Shared sums, int count) const {
    float d[kChains][kDown][4] = {};
#pragma unroll
    for (int k = 0; k < kAcross; k += 2) {
      const uint4 b = this->FourPackets(operand, 2 * k);
#pragma unroll
      for (int m = 0; m < kDown; ++m)
        ptx::MultiplyAdd<Element>(d[0][m], Weights(*this, m, k), b.x, b.y);
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        ptx::MultiplyAdd<Element>(d[kChains - 1][m], Weights(*this, m, k + 1), b.z, b.w);
      }
    }
    this->Store(d, sums, count);
  }

 private:
  static constexpr int kDown = kRows / 16;
  static constexpr int kAcross = kDepth / 16;
  // A tensor core is kept busy by four independent sums, and serves two warps.
  static constexpr int kChains = 2 / kDown;
  static constexpr int kShared = SharedDepth({kRows, kDepth}, DType::kF16, ptx::kHopper) / 16;

  // The fragments in shared memory lie evenly among the others, which hide their loads.
  __device__ static auto& Weights(auto& self, int m, int k) {
    const int before = k * kShared / kAcross;
    if ((k + 1) * kShared / kAcross == before) return self.weights_[m][k - before];
    return (&ptx::At<std::remove_reference_t<decltype(self.weights_[0][0])>>(
        self.shared_))[(before * kDown + m) * kWarp];
  }

  const ptx::Shared shared_;
  uint4 weights_[kDown][kAcross - kShared];
};

// An f32 is its first 11 bits and a rest. Three products of those parts keep all of f32's range,
// and about 21 of its 24 bits. The tensor cores round their sums toward zero, so the two small
// products are kept apart.
template <int kRows, int kDepth>
class Tf32Product : public TensorProduct<Tf32Product<kRows, kDepth>> {
  using Base = TensorProduct<Tf32Product>;
  using Base::lane;

 public:
  __device__ Tf32Product(const void* weights, const Problem& problem, int row, int depth,
                         const Geometry& at)
      : Base(at) {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      const int own_row = row + m * 16 + lane() / 4 * 2;
#pragma unroll
      for (int k = 0; k < kAcross; ++k) {
        const int first = depth + k * 8 + lane() % 4;
        const auto* upper =
            static_cast<const uint32_t*>(weights) + own_row * problem.depth() + first;
        const auto* lower = upper + problem.depth();
        weights_[m][k] = own_row < problem.rows() && first < problem.depth()
                             ? uint4{__ldg(upper), __ldg(lower), __ldg(upper + 4), __ldg(lower + 4)}
                             : uint4{};
      }
    }
  }

  __device__ void MultiplyFew(ptx::Shared operand, ptx::Shared sums, int count) const {
    // The address is even. With a constant, the compiler would keep all the weights' rests.
    const uint32_t mask = ptx::kTf32Bits | (operand & 1);
    const auto rest = [&](uint32_t whole) {
      return __float_as_uint(__uint_as_float(whole) - __uint_as_float(whole & mask));
    };
    float d[kChains][kDown][4] = {};
    const auto add = [&](int k, uint32_t b0, uint32_t b1) {
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        const uint4& a = weights_[m][k];
        ptx::MultiplyAddTf32(d[0][m], a, rest(b0), rest(b1));
        ptx::MultiplyAddTf32(d[kChains - 1][m], a, b0, b1);
      }
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        const uint4& a = weights_[m][k];
        ptx::MultiplyAddTf32(d[kChains - 2][m], {rest(a.x), rest(a.y), rest(a.z), rest(a.w)}, b0,
                             b1);
      }
    };
#pragma unroll
    for (int k = 0; k < kAcross; k += 2) {
      const uint4 b = this->FourPackets(operand, 2 * k);
      add(k, b.x, b.y);
      add(k + 1, b.z, b.w);
    }
    // An infinity's rest is NaN. The large product then has the whole answer, so a small one need
    // only be finite.
#pragma unroll
    for (int at = 0; at < (kChains - 1) * kDown * 4; ++at) {
      float& small = d[at / 4 / kDown][at / 4 % kDown][at % 4];
      small = fmaxf(fminf(small, FLT_MAX / 2), -FLT_MAX / 2);
    }
    this->Store(d, sums, count);
  }

 private:
  static constexpr int kDown = kRows / 16;
  static constexpr int kAcross = kDepth / 8;
  static constexpr int kChains = 4 - kDown;

  uint4 weights_[kDown][kAcross];
};

// In exact f32, two columns at a time. A lane holds 4 rows, and a share of their packets.
template <int kRows, int kDepth>
class WideProduct {
 public:
  static constexpr int kFew = 1;

  __device__ WideProduct(const void* weights, const Problem& problem, int row, int depth,
                         const Geometry& at)
      : columns_(ptx::Kept(at.columns)),
        packet_bytes_(ptx::Kept(at.column_stride * kPacketBytes)),
        column_bytes_(ptx::Kept(at.row_stride * 4)) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
#pragma unroll
      for (int p = 0; p < kPackets; ++p) {
        const int own_row = row + RowOf(r);
        const int k = depth + (p * kShares + share()) * 4;
        const float* from = static_cast<const float*>(weights) + own_row * problem.depth() + k;
        const bool inside = own_row < problem.rows() && k < problem.depth();
        weights_[r][p] = inside ? __ldg(reinterpret_cast<const float4*>(from)) : float4{};
      }
    }
  }

  __device__ int operand_offset() const { return share() * packet_bytes_; }
  __device__ int sums_offset() const { return RowOf(0) * 4; }

  __device__ void MultiplyFew(ptx::Shared operand, ptx::Shared sums, int /*count*/) const {
    MultiplyColumns<1>(operand, sums);
  }

  __device__ void Multiply(ptx::Shared operand, ptx::Shared sums) const {
    int left = columns_;
#pragma unroll 1
    for (; left >= 2; left -= 2, operand += 2 * kPacketBytes, sums += 2 * column_bytes_) {
      MultiplyColumns<2>(operand, sums);
    }
    if (left == 1) MultiplyColumns<1>(operand, sums);
  }

 private:
  template <int kCount>
  __device__ void MultiplyColumns(ptx::Shared operand, ptx::Shared sums) const {
    float all[kCount][4] = {};
#pragma unroll
    for (int column = 0; column < kCount; ++column) {
      float (&d)[4] = all[column];
#pragma unroll
      for (int p = 0; p < kPackets; ++p) {
        const float4 v =
            ptx::At<float4>(operand + p * kShares * packet_bytes_ + column * kPacketBytes);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const float4& w = weights_[r][p];
          d[r] = fmaf(w.w, v.w, fmaf(w.z, v.z, fmaf(w.y, v.y, fmaf(w.x, v.x, d[r]))));
        }
      }
    }
#pragma unroll
    for (float (&d)[4] : all) {
      // RowOf pairs the rows so that each trade halves those that a lane is left with.
      d[0] += __shfl_xor_sync(~0U, d[2], 2 * kGroups);
      d[1] += __shfl_xor_sync(~0U, d[3], 2 * kGroups);
    }
#pragma unroll
    for (float (&d)[4] : all) d[0] += __shfl_xor_sync(~0U, d[1], kGroups);
#pragma unroll
    for (int gap = 4 * kGroups; gap < kWarp; gap *= 2) {
#pragma unroll
      for (float (&d)[4] : all) d[0] += __shfl_xor_sync(~0U, d[0], gap);
    }
#pragma unroll
    for (int column = 0; column < kCount; ++column) {
      if (kShares == 4 || share() < 4)
        ptx::At<float>(sums + column * column_bytes_) = all[column][0];
    }
  }

  static constexpr int kGroups = kRows / 4;
  static constexpr int kShares = kWarp / kGroups;
  static constexpr int kPackets = kDepth / 4 / kShares;

  __device__ static int share() { return threadIdx.x % kWarp / kGroups; }
  __device__ static int RowOf(int r) { return threadIdx.x % kGroups * 4 + (r ^ (share() % 4)); }

  const int columns_, packet_bytes_, column_bytes_;
  float4 weights_[4][kPackets];
};

}  // namespace rondo::cuda
