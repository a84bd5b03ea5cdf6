// A block computes one tile of sums. Its eight warps share the tile's rows, its columns and, in a
// small tile, its depth. Slices of the inputs and the weights pass through a ring in shared memory:
// the barrier in the main loop waits for the next slice to arrive, and for the last one to be done
// with. The sums then meet in the same memory, and leave it along their rows.
#include "engine/cuda/product_parts.cuh"

// Before sm_80 the kernel is empty, and refers to none of its parts.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace rondo::engine::cuda {
namespace {

constexpr int kThreads = ProductKernel::kThreads;

template <int Tile>
struct Shape {
  static constexpr int kRows = kProductTiles[Tile].rows, kColumns = kProductTiles[Tile].columns;
  static constexpr int kDepth = kProductTiles[Tile].depth;
  static constexpr int kWarpsDeep = kDepth / 32, kWarpsDown = (kRows + 31) / 32;
  static constexpr int kWarpsAcross = 8 / kWarpsDeep / kWarpsDown;
  // A warp's instructions, of 16 rows by 8 columns each.
  static constexpr int kDown = kRows / kWarpsDown / 16, kAcross = kColumns / kWarpsAcross / 8;
  static constexpr int kSliceWords = (kRows + kColumns) * kDepth;
  static constexpr int kSlices = 3;
  static constexpr int kRingBytes = kSlices * kSliceWords * 4;
};

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// These copy `bytes`, and fill the rest with zeros.
__device__ __forceinline__ void CopyFour(float* to, const float* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(bytes)
               : "memory");
}
__device__ __forceinline__ void CopyOne(float* to, const float* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(bytes)
               : "memory");
}
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int Pending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

template <DType Type>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
  uint32_t both;
  if constexpr (Type == DType::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
}

// 16 x 8 sums over 16 terms, or in TF32 over 8.
template <DType Type>
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define RONDO_MMA(shape)                                                                     \
  asm("mma.sync.aligned." shape ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (Type == DType::kF32) RONDO_MMA("m16n8k8.row.col.f32.tf32.tf32");
  if constexpr (Type == DType::kF16) RONDO_MMA("m16n8k16.row.col.f32.f16.f16");
  if constexpr (Type == DType::kBF16) RONDO_MMA("m16n8k16.row.col.f32.bf16.bf16");
#undef RONDO_MMA
}

// Where four terms of a row lie in a slice. Odd rows swap halves of each 32, to spread the banks.
template <int Depth>
__device__ __forceinline__ int Place(int row, int four) {
  return row * Depth + (four ^ (row % 2 * 4)) * 4;
}

// Adds 16 terms to a warp's sums. A lane takes four neighbouring terms of inputs and weights alike,
// which is not their order in the instruction, but gives the same sum.
template <typename S, DType Precision>
__device__ __forceinline__ void Multiply(const float* inputs, const float* weights, int four,
                                         float (&sums)[S::kDown][S::kAcross][4]) {
  const int row = threadIdx.x % 32 / 4;
  const auto read = [&](const float* from, int first) {
    return *reinterpret_cast<const float4*>(from + first * S::kDepth + Place<S::kDepth>(row, four));
  };
  uint32_t high[S::kDown][2][4], low[S::kDown][2][4];
#pragma unroll
  for (int down = 0; down < S::kDown; ++down) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 x = read(inputs, down * 16 + half * 8);
      if constexpr (Precision == DType::kF32) {
        Split(x.x, high[down][0][half], low[down][0][half]);
        Split(x.y, high[down][0][half + 2], low[down][0][half + 2]);
        Split(x.z, high[down][1][half], low[down][1][half]);
        Split(x.w, high[down][1][half + 2], low[down][1][half + 2]);
      } else {
        high[down][0][half] = Pack<Precision>(x.x, x.y);
        high[down][0][half + 2] = Pack<Precision>(x.z, x.w);
      }
    }
  }
#pragma unroll
  for (int across = 0; across < S::kAcross; ++across) {
    const float4 w = read(weights, across * 8);
    uint32_t w_high[4], w_low[4];
    Split(w.x, w_high[0], w_low[0]);
    Split(w.y, w_high[1], w_low[1]);
    Split(w.z, w_high[2], w_low[2]);
    Split(w.w, w_high[3], w_low[3]);
#pragma unroll
    for (int down = 0; down < S::kDown; ++down) {
      if constexpr (Precision == DType::kF32) {
        float own[4] =
            {};  // The tensor cores round towards zero, so the running sum stays outside.
        Mma<DType::kF32>(own, low[down][0], w_high[0], w_high[1]);
        Mma<DType::kF32>(own, low[down][1], w_high[2], w_high[3]);
        Mma<DType::kF32>(own, high[down][0], w_low[0], w_low[1]);
        Mma<DType::kF32>(own, high[down][1], w_low[2], w_low[3]);
        Mma<DType::kF32>(own, high[down][0], w_high[0], w_high[1]);
        Mma<DType::kF32>(own, high[down][1], w_high[2], w_high[3]);
#pragma unroll
        for (int at = 0; at < 4; ++at) sums[down][across][at] += own[at];
      } else {
        Mma<Precision>(sums[down][across], high[down][0], Pack<Precision>(w.x, w.y),
                       Pack<Precision>(w.z, w.w));
      }
    }
  }
}

template <typename S>
class Block {
 public:
  __device__ Block(const ProductArguments& arguments, float* ring, float* (&rows)[3][S::kRows])
      : arguments_(arguments), ring_(ring), rows_(rows) {
    const int across = (arguments.outputs + S::kColumns - 1) / S::kColumns;
    first_row_ = blockIdx.x / across * S::kRows;
    first_column_ = blockIdx.x % across * S::kColumns;
    second_ = (arguments.operands[0].depth + 3) / 4 * 4;
    depth_ = second_ + arguments.operands[1].depth;
  }

  __device__ int depth() const { return depth_; }
  __device__ float* Slice(int slice) const { return ring_ + slice % S::kSlices * S::kSliceWords; }

  // Where each row of the tile begins, in each operand and in the result.
  __device__ void FindRows() const {
    for (int at = threadIdx.x; at < 3 * S::kRows; at += kThreads) {
      const int which = at / S::kRows, index = first_row_ + at % S::kRows;
      rows_[which][at % S::kRows] = which < 2 ? InputAt(arguments_, which, blockIdx.y, index)
                                              : OutputAt(arguments_, blockIdx.y, index);
    }
  }

  __device__ void FetchWeights(int slice) const {
    const int term = slice * S::kDepth + Four() * 4;
    if (term >= (depth_ + 15) / 16 * 16) return;
    const float* first = arguments_.weights + (term < depth_ ? term : 0);
#pragma unroll
    for (int at = 0; at < S::kColumns; at += kRowsAtOnce) {
      const int column = at + threadIdx.x / kFours;
      const int64_t output =
          blockIdx.y * arguments_.outputs + min(first_column_ + column, arguments_.outputs - 1);
      CopyFour(Slice(slice) + Place<S::kDepth>(S::kRows + column, Four()),
               first + output * arguments_.weight_stride, term < depth_ ? 16 : 0);
    }
  }

  __device__ void FetchInputs(int slice) const {
    int term = slice * S::kDepth + Four() * 4;
    if (term >= (depth_ + 15) / 16 * 16) return;
    const int which = term >= second_ && term < depth_;
    const ProductOperand& operand = arguments_.operands[which];
    term -= which * second_;
    const int count = min(max(operand.depth - term, 0), 4);
    const auto offset = [&](int at) {
      return at >= count ? 0 : operand.terms ? operand.terms[term + at] : term + at;
    };
    float* to = Slice(slice) + Place<S::kDepth>(threadIdx.x / kFours, Four());
    float* const* rows = &rows_[which][threadIdx.x / kFours];
    if (operand.in_fours) {
      const int first = offset(0);
#pragma unroll
      for (int at = 0; at < S::kRows; at += kRowsAtOnce)
        CopyFour(to + at * S::kDepth, rows[at] + first, 4 * count);
      return;
    }
#pragma unroll
    for (int one = 0; one < 4; ++one) {
      const int own = offset(one);
#pragma unroll
      for (int at = 0; at < S::kRows; at += kRowsAtOnce)
        CopyOne(to + at * S::kDepth + one, rows[at] + own, one < count ? 4 : 0);
    }
  }

  __device__ int column() const { return first_column_ + threadIdx.x % S::kColumns; }
  __device__ float Bias() const {
    return arguments_.bias[blockIdx.y * arguments_.outputs + min(column(), arguments_.outputs - 1)];
  }

  // `first_row` and `first_column` are the warp's, within the tile.
  __device__ void Store(const float (&sums)[S::kDown][S::kAcross][4], int deep, int first_row,
                        int first_column, float bias) const {
    constexpr int kStride = S::kColumns + 8;
    static_assert(S::kWarpsDeep * S::kRows * kStride * 4 <= S::kRingBytes);
    const int lane = threadIdx.x % 32;
    float* own =
        ring_ + (deep * S::kRows + first_row + lane / 4) * kStride + first_column + lane % 4 * 2;
#pragma unroll
    for (int at = 0; at < S::kDown * S::kAcross * 2; ++at) {
      const int half = at % 2, across = at / 2 % S::kAcross, down = at / 2 / S::kAcross;
      *reinterpret_cast<float2*>(own + (down * 16 + half * 8) * kStride + across * 8) = {
          sums[down][across][2 * half], sums[down][across][2 * half + 1]};
    }
    __syncthreads();
    if (column() >= arguments_.outputs) return;
    const int rows = min(S::kRows, arguments_.rows * arguments_.places - first_row_);
    constexpr int kApart = kThreads / S::kColumns, kAtOnce = S::kRows >= 4 * kApart ? 4 : 1;
    for (int first = threadIdx.x / S::kColumns; first < rows; first += kAtOnce * kApart) {
      float totals[kAtOnce];
      float* places[kAtOnce];
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        const int row = first + at * kApart;
        totals[at] = bias;
        places[at] = rows_[2][row] + column();
#pragma unroll
        for (int part = 0; part < S::kWarpsDeep; ++part)
          totals[at] += ring_[(part * S::kRows + row) * kStride + threadIdx.x % S::kColumns];
      }
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        if (first + at * kApart < rows)
          *places[at] = Activated(arguments_.activation, totals[at], arguments_.parameter);
      }
    }
  }

 private:
  static constexpr int kFours = S::kDepth / 4, kRowsAtOnce = kThreads / kFours;

  // Which four terms of each slice this thread fetches.
  static __device__ int Four() { return threadIdx.x % kFours; }

  const ProductArguments& arguments_;
  float* ring_;
  float* (&rows_)[3][S::kRows];
  int first_row_, first_column_;
  int second_, depth_;  // Where the second operand's terms begin, and end.
};

template <int Tile, DType Precision>
__global__ void __launch_bounds__(kThreads, 2)
    Product([[maybe_unused]] const __grid_constant__ ProductArguments arguments) {
#if __CUDA_ARCH__ >= 800
  using S = Shape<Tile>;
  extern __shared__ __align__(128) float ring[];
  __shared__ float* rows[3][S::kRows];
  const Block<S> block(arguments, ring, rows);
  LetNextKernelBegin();
  for (int slice = 0; slice < S::kSlices - 1; ++slice) block.FetchWeights(slice);
  block.FindRows();
  const float bias = block.Bias();
  __syncthreads();
  AwaitLastKernel();  // It writes the inputs.
  for (int slice = 0; slice < S::kSlices - 1; ++slice) {
    block.FetchInputs(slice);
    CommitCopies();
  }
  const int warp = threadIdx.x / 32, deep = warp / (S::kWarpsDown * S::kWarpsAcross);
  const int first_row = warp % S::kWarpsDown * S::kDown * 16;
  const int first_column = warp / S::kWarpsDown % S::kWarpsAcross * S::kAcross * 8;
  float sums[S::kDown][S::kAcross][4] = {};
  for (int slice = 0; slice * S::kDepth < block.depth(); ++slice) {
    AwaitCopies<S::kSlices - 2>();
    __syncthreads();
    block.FetchWeights(slice + S::kSlices - 1);
    block.FetchInputs(slice + S::kSlices - 1);
    CommitCopies();
    const float* inputs = block.Slice(slice) + first_row * S::kDepth;
    const float* weights = block.Slice(slice) + (S::kRows + first_column) * S::kDepth;
#pragma unroll
    for (int term = deep * 32; term < deep * 32 + 32; term += 16) {
      if (slice * S::kDepth + term < block.depth())
        Multiply<S, Precision>(inputs, weights, term / 4 + threadIdx.x % 4, sums);
    }
  }
  __syncthreads();
  block.Store(sums, deep, first_row, first_column, bias);
#endif
}

template <int Tile>
ProductKernel KernelFor(int tile, DType precision) {
  if constexpr (Tile > 0) {
    if (tile < Tile) return KernelFor<Tile - 1>(tile, precision);
  }
  const auto function = precision == DType::kF16    ? Product<Tile, DType::kF16>
                        : precision == DType::kBF16 ? Product<Tile, DType::kBF16>
                                                    : Product<Tile, DType::kF32>;
  return {reinterpret_cast<const void*>(function), Shape<Tile>::kRingBytes};
}

}  // namespace

ProductKernel ProductKernelFor(int tile, DType precision) {
  return KernelFor<sizeof(kProductTiles) / sizeof(ProductTile) - 1>(tile, precision);
}

}  // namespace rondo::engine::cuda
