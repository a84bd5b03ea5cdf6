// A block takes tiles of 128 rows in turn, half of each for each of its two warpgroups. Those never
// meet, so one can multiply while the other loads, adds or stores.
//
// Registers: a slice of the inputs, straight from global memory, its sums, and the running sums.
// Shared: a ring of slices of the weights, which the copy engine fills at the first thread's word.
//   A slice's `full` barrier waits for its bytes, and its `empty` one for all eight warps.
#include "engine/cuda/hopper_product.h"
#include "engine/cuda/product_parts.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace rondo::engine::cuda {
namespace {

namespace ptx = rondo::cuda::ptx;

constexpr int kRing = 5;

template <int Columns>
constexpr int kSliceBytes = Columns * SplitLayout::kWordsPerOutput * 4;

#if __CUDA_ARCH__ == 900

constexpr int kLead = 3;  // So that a slot has long been empty when its turn comes.

struct Tile {
  int group, first_row, first_column;
};

template <int Columns>
struct Tiles {
  __device__ explicit Tiles(const ProductArguments& all)
      : across((all.outputs + Columns - 1) / Columns),
        down((all.rows * all.places + kHopperRows - 1) / kHopperRows),
        count(across * down * all.groups),
        second_half(SplitLayout::Halves(all.operands[0].depth)),
        slices((second_half + SplitLayout::Halves(all.operands[1].depth) + 1) / 2) {}

  __device__ Tile operator[](int index) const {
    return {index / across / down, index / across % down * kHopperRows, index % across * Columns};
  }

  const int across, down, count;
  const int second_half, slices;  // The former is where the second operand begins.
};

// It numbers the slices of all of the block's tiles in a row.
template <int Columns>
class Ring {
 public:
  __device__ Ring(const ProductArguments& all, const Tiles<Columns>& tiles, uint64_t* barriers)
      : all_(all), tiles_(tiles), barriers_(ptx::AddressOf(barriers)) {
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < kRing; ++slot) {
        ptx::InitBarrier(Full(slot));
        ptx::InitBarrier(Empty(slot), ProductKernel::kThreads / 32);
      }
      ptx::FenceForBulkCopy();
      for (int slice = 0; slice < kLead; ++slice) Fetch(slice);
    }
    __syncthreads();
  }

  __device__ ptx::Shared Await() const {
    ptx::WaitForPhase(Full(next_), next_ / kRing & 1);
    return Slot(next_);
  }
  __device__ void FetchAhead() {
    if (threadIdx.x == 0) Fetch(next_ + kLead);
    __syncwarp();
  }
  __device__ void Release() {
    if (threadIdx.x % 32 == 0) ptx::ArriveAt(Empty(next_));
    ++next_;
  }

 private:
  __device__ ptx::Shared Full(unsigned slice) const { return barriers_ + slice % kRing * 8; }
  __device__ ptx::Shared Empty(unsigned slice) const { return Full(slice) + kRing * 8; }
  __device__ static ptx::Shared Slot(unsigned slice) {
    return ptx::SharedMemory() + slice % kRing * kSliceBytes<Columns>;
  }

  __device__ void Fetch(unsigned slice) {
    const int64_t words = SplitLayout::Padded(all_.outputs) * SplitLayout::kWordsPerOutput;
    if (left_ == 0) {
      if (tile_ >= tiles_.count) return;
      const Tile tile = tiles_[tile_];
      from_ = all_.weights + tile.group * tiles_.slices * words +
              tile.first_column * SplitLayout::kWordsPerOutput;
      left_ = tiles_.slices;
      tile_ += gridDim.x;
    }
    if (slice >= kRing) ptx::WaitForPhase(Empty(slice), (slice / kRing - 1) & 1);
    ptx::ExpectBytes(Full(slice), kSliceBytes<Columns>);
    ptx::BulkLoad(Slot(slice), from_, kSliceBytes<Columns>, Full(slice));
    from_ += words;
    --left_;
  }

  const ProductArguments& all_;
  const Tiles<Columns>& tiles_;
  const ptx::Shared barriers_;
  unsigned next_ = 0;
  // What the first thread fetches next: the rest of one tile, and then this one.
  const float* from_ = nullptr;
  int left_ = 0, tile_ = blockIdx.x;
};

// This thread has that row of a tile, and the one eight further on.
__device__ int OwnRow(const Tile& tile) {
  return tile.first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
}

// Eight terms of a slice in each of the thread's rows.
class Inputs {
 public:
  __device__ void FindRows(const ProductArguments& all, const Tile& tile) {
#pragma unroll
    for (int at = 0; at < 4; ++at)
      rows_[at / 2][at % 2] = InputAt(all, at / 2, tile.group, OwnRow(tile) + at % 2 * 8);
  }

  __device__ void Load(const ProductArguments& all, int slice, int second_half) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int half = 2 * slice + own;
      const bool second = half >= second_half;
      const ProductOperand &one = all.operands[0], &other = all.operands[1];
      const int32_t* const terms = second ? other.terms : one.terms;
      const int depth = second ? other.depth : one.depth;
      const int term = (half - second * second_half) * SplitLayout::kHalf + threadIdx.x % 4 * 4;
      const float* const rows[2] = {second ? rows_[1][0] : rows_[0][0],
                                    second ? rows_[1][1] : rows_[0][1]};
      if ((second ? other.in_fours : one.in_fours) && term + 4 <= depth) {
        const int first = terms ? __ldg(terms + term) : term;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float4 four = *reinterpret_cast<const float4*>(rows[row] + first);
          float* to = &values_[row][4 * own];
          to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        }
        continue;
      }
      int offsets[4] = {term, term + 1, term + 2, term + 3};
      if (terms != nullptr) {
#pragma unroll
        for (int& offset : offsets) offset = __ldg(terms + min(offset, depth - 1));
      }
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        values_[at / 4][4 * own + at % 4] =
            term + at % 4 < depth ? rows[at / 4][offsets[at % 4]] : 0;
      }
    }
  }

  // As the fragments of four products.
  __device__ void SplitInto(uint32_t (&high)[4][4], uint32_t (&low)[4][4]) const {
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      Split(values_[at % 2][at / 2], high[at / 4][at % 4], low[at / 4][at % 4]);
      asm volatile("" : "+r"(high[at / 4][at % 4]), "+r"(low[at / 4][at % 4]));  // Not later.
    }
  }

 private:
  const float* rows_[2][2];  // By operand.
  float values_[2][8];
};

// The tensor cores round towards zero. So the small products come first, and a slice has sums of
// its own.
template <int Columns>
__device__ __forceinline__ void Multiply(const uint32_t (&high)[4][4], const uint32_t (&low)[4][4],
                                         ptx::Shared weights, float (&sums)[Columns / 2]) {
  constexpr int kCoreBytes = 128, kEightBytes = 16 * kCoreBytes, kRestBytes = 8 * kCoreBytes;
  const uint64_t first = ptx::DescribeCores(weights, kCoreBytes, kEightBytes);
  ptx::BeginProducts();
#pragma unroll
  for (int at = 0; at < 12; ++at) {
    const int part = at / 4, step = at % 4;
    const uint32_t (&x)[4] = part == 0 ? low[step] : high[step];
    const uint64_t w = first + ((part == 1 ? kRestBytes : 0) + 2 * step * kCoreBytes) / 16;
    ptx::MultiplyTf32<64>(sums, x, w, at > 0);
    if constexpr (Columns > 64)
      ptx::MultiplyTf32<Columns - 64>(sums + 32, x, w + 8 * kEightBytes / 16, at > 0);
  }
  ptx::CommitProducts();
}

// A thread's sums are [Columns / 16][2][its rows][2], and the outer pairs are neighbours.
__device__ int SumOf(int row, int nth) { return nth / 2 * 4 + row * 2 + nth % 2; }
__device__ int OutputOf(const Tile& tile, int nth) {
  return tile.first_column + nth / 4 * 16 + threadIdx.x % 4 * 4 + nth % 4;
}

template <int Columns>
__device__ __forceinline__ void Store(const ProductArguments& all, const Tile& tile,
                                      float* const (&rows)[2], float (&sums)[Columns / 2]) {
  using graph::Op;
  const auto apply = [&](Op op) {
#pragma unroll
    for (float& sum : sums) sum = Activated(op, sum, all.parameter);
  };
  if (all.activation == Op::kSigmoid) apply(Op::kSigmoid);
  if (all.activation == Op::kTanh) apply(Op::kTanh);
  if (all.activation == Op::kRelu) apply(Op::kRelu);
  if (all.activation == Op::kLeakyRelu) apply(Op::kLeakyRelu);
  if (all.activation == Op::kElu) apply(Op::kElu);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (OwnRow(tile) + 8 * row >= all.rows * all.places) return;
    const bool aligned = reinterpret_cast<uintptr_t>(rows[row]) % 16 == 0;
#pragma unroll
    for (int nth = 0; nth < Columns / 4; nth += 4) {
      const int output = OutputOf(tile, nth);
      const auto sum = [&](int at) { return sums[SumOf(row, nth + at)]; };
      if (aligned && output + 4 <= all.outputs) {
        *reinterpret_cast<float4*>(rows[row] + output) = {sum(0), sum(1), sum(2), sum(3)};
        continue;
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        if (output + at < all.outputs) rows[row][output + at] = sum(at);
      }
    }
  }
}

#endif

template <int Columns>
__global__ void __launch_bounds__(ProductKernel::kThreads, 1)
    Product([[maybe_unused]] const __grid_constant__ ProductArguments all) {
#if __CUDA_ARCH__ == 900
  __shared__ __align__(128) uint64_t barriers[16];
  const Tiles<Columns> tiles(all);
  LetNextKernelBegin();
  Ring<Columns> ring(all, tiles, barriers);
  Inputs inputs;
  inputs.FindRows(all, tiles[blockIdx.x]);
  AwaitLastKernel();
  inputs.Load(all, 0, tiles.second_half);
  for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Tile tile = tiles[index];
    float* const outputs[2] = {OutputAt(all, tile.group, OwnRow(tile)),
                               OutputAt(all, tile.group, OwnRow(tile) + 8)};
    float sums[Columns / 2], own[Columns / 2];
#pragma unroll
    for (int nth = 0; nth < Columns / 4; ++nth) {
      sums[SumOf(0, nth)] = sums[SumOf(1, nth)] =
          __ldg(all.bias + tile.group * all.outputs + min(OutputOf(tile, nth), all.outputs - 1));
    }
#pragma unroll 1
    for (int slice = 0; slice < tiles.slices; ++slice) {
      uint32_t high[4][4], low[4][4];
      inputs.SplitInto(high, low);
      Multiply<Columns>(high, low, ring.Await(), own);
      const bool last = slice + 1 == tiles.slices, more = index + gridDim.x < tiles.count;
      if (last && more) inputs.FindRows(all, tiles[index + gridDim.x]);
      if (!last || more) inputs.Load(all, last ? 0 : slice + 1, tiles.second_half);
      ring.FetchAhead();
      ptx::AwaitProducts(own);
      ring.Release();
#pragma unroll
      for (int at = 0; at < Columns / 2; ++at) sums[at] += own[at];
    }
    Store<Columns>(all, tile, outputs, sums);
  }
#endif
}

template <int Columns>
ProductKernel KernelOf() {
  return {reinterpret_cast<const void*>(Product<Columns>), kRing * kSliceBytes<Columns>};
}

}  // namespace

ProductKernel HopperProductFor(int columns) {
  return columns == 64 ? KernelOf<64>() : columns == 96 ? KernelOf<96>() : KernelOf<128>();
}

}  // namespace rondo::engine::cuda
