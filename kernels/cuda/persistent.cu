// One launch runs all of a window's turns, for every cell and both passes. A team of blocks shares
// the hidden units and takes some tiles of sequences. Teams never wait for each other. Half of a
// block's warps multiply, and the other half run the cell, a thread for each unit and column.
//
// Registers: the product warps hold the block's rows of the recurrent weights.
// Shared: for each tile, the whole operand, the block's sums and its units' states. Also the steps'
//   offsets, each cell thread's inputs for its next few jobs, and the weights that the registers
//   have no room for. A job is one turn of one tile.
// Global: the input product, y, the tape, and for Exchange::kGrid the mailbox.
//
// In each job, product warps wait for the operand, and cell warps for the sums: see exchange.cuh.
// Cell warps do their loads and stores while the product runs.
#include <type_traits>

#include "kernels/cuda/exchange.cuh"
#include "kernels/cuda/passes.cuh"
#include "kernels/cuda/products.cuh"

namespace rondo::cuda {
namespace {

__device__ StepRow& StepAt(ptx::Shared base, int step) {
  return ptx::At<StepRow>(base + SharedLayout::kSteps +
                          (step + SharedLayout::kStepMargin) * sizeof(StepRow));
}

__device__ int FirstRank(const PersistentArguments& in) {
  return in.first_rank + blockIdx.x / in.geometry.blocks * in.geometry.sequences();
}

// Readies shared memory, and returns how many steps the team's longest sequence has.
__device__ int SetUp(const PersistentArguments& in) {
  const Recurrence& all = in.recurrence;
  const SharedLayout layout(in.geometry);
  for (int byte = layout.operands + threadIdx.x * 16; byte < layout.weights;
       byte += kBlockThreads * 16) {
    ptx::At<uint4>(ptx::SharedMemory() + byte) = {};
  }
  if (threadIdx.x < 2 * kMaxTiles) {
    ptx::InitBarrier(ptx::SharedMemory() + SharedLayout::kBarriers +
                     threadIdx.x * sizeof(uint64_t));
  }
  ptx::FenceForBulkCopy();
  int steps = 0;
  const int end = all.steps + SharedLayout::kStepMargin;
  for (int first = -SharedLayout::kStepMargin; first < end; first += kBlockThreads) {
    const int step = first + threadIdx.x;
    const StepRow row = RowOfStep(all.batch, all.steps, in.offsets, step);
    if (step < end) StepAt(ptx::SharedMemory(), step) = row;
    steps += __syncthreads_count(row.running > FirstRank(in));
  }
  if (in.geometry.exchange == Exchange::kCluster) ptx::SyncCluster();
  return steps;
}

// Goes through the patches to the geometry's own.
template <typename Operand, int kPatch = 0>
__device__ __forceinline__ void RunProducts(const PersistentArguments& in, int turns) {
  constexpr DType kType = sizeof(Operand) == 4 ? DType::kF32 : DType::kF16;
  if constexpr (kPatch + 1 < PatchesOf(kType).size()) {
    if (in.geometry.patch != kPatch) return RunProducts<Operand, kPatch + 1>(in, turns);
  }
  constexpr Patch kShape = PatchesOf(kType)[kPatch];
  if constexpr (CanHold(kShape, kType, ptx::kHopper)) {
    using Product = std::conditional_t<
        sizeof(Operand) == 2, NarrowProduct<Operand, kShape.rows, kShape.depth>,
        std::conditional_t<kShape.in_tf32, Tf32Product<kShape.rows, kShape.depth>,
                           WideProduct<kShape.rows, kShape.depth>>>;
    const Geometry& at = in.geometry;
    const Problem& problem = in.recurrence.problem;
    const int warp = ptx::Kept(threadIdx.x / kWarp);
    const int row = warp % at.row_warps * kShape.rows;
    const int split = warp / at.row_warps;
    if (split >= at.splits) return;
    const Product product(in.recurrence.directions[blockIdx.y].weights, problem,
                          blockIdx.x % at.blocks * at.units * problem.sums_per_unit() + row,
                          split * kShape.depth, at);
    const int operand = ptx::Now(split * kShape.depth * sizeof(Operand) * at.column_stride +
                                 product.operand_offset());
    const int sums = ptx::Now((split * at.columns * at.row_stride + row) * sizeof(float) +
                              product.sums_offset());
    VisitChannel(in, [&]<typename TheChannel>(const TheChannel& channel) {
      const int end = ptx::Kept(turns);
      const auto run = [&](auto few_columns) {
#pragma unroll 1
        for (int turn = 0; turn < end; ++turn) {
          int tile = 0;
#pragma unroll 1
          do {
            const ptx::Shared from = ptx::Now(channel.Operand(tile, turn) + operand);
            const ptx::Shared to = ptx::Now(channel.Sums(tile) + sums);
            channel.AwaitOperand(tile, turn);
            few_columns ? product.MultiplyFew(from, to, at.columns) : product.Multiply(from, to);
            channel.AnnounceSums(tile);
          } while (++tile < channel.tiles());
        }
      };
      TheChannel::kSingle&& at.columns <= Product::kFew ? run(std::true_type())
                                                        : run(std::false_type());
    });
  }
}

// A cell thread with a unit and a column. Those that fill up the last such warp only keep step.
template <typename ThePass, typename TheChannel>
class CellThread {
 public:
  __device__ CellThread(const PersistentArguments& in, const TheChannel& channel,
                        const auto& equations, int steps)
      : at_(in.geometry),
        channel_(channel),
        batch_(in.recurrence.batch),
        steps_(ptx::Kept(steps)),
        column_(CellIndex() / at_.units),
        unit_(blockIdx.x % at_.blocks * at_.units + CellIndex() % at_.units),
        pass_(equations, in.recurrence, in.recurrence.directions[blockIdx.y], unit_),
        rank_(column_ < at_.columns && pass_.exists() ? FirstRank(in) + column_ : kNoRank) {}

  __device__ void Run(int turns) {
#pragma unroll 1
    for (int job = 0; job < kAhead; ++job) Prefetch(job);
#pragma unroll 1
    for (int tile = 0; tile < channel_.tiles(); ++tile) {
      State(tile) = HasSequence(tile) ? pass_.Load(Rank(tile)) : UnitState{};
      Put(pass_.First(State(tile)), channel_.Operand(tile, 0) + operand_);
      channel_.Send(tile, 0);
      channel_.Collect(tile, 0, turns);
    }
    ptx::AwaitCopies<kAhead - 1>();
    // Each job is made ready in the round before its own, or the compiler would do that after the
    // wait.
    Job job = Ready(0, 0, 0, ReadInput(0));
#pragma unroll 1
    do {
      job = RunJob(job, turns);
    } while (job.turn < turns);
#pragma unroll 1
    for (int tile = 0; tile < channel_.tiles() && HasSequence(tile); ++tile)
      pass_.Store(Rank(tile), State(tile));
    if (HasSequence(0)) pass_.Finish(Rank(0));
  }

 private:
  using Operand = typename ThePass::Operand;
  using Sums = typename ThePass::Sums;
  using Input = typename ThePass::Input;
  static constexpr int kNoRank = 1 << 30;
  static constexpr int kSends = ThePass::kProblem.sends_per_unit();
  static_assert(sizeof(Input) <= SharedLayout::kInputBytes && sizeof(Input) % sizeof(uint2) == 0);

  struct Job {
    int index, tile, turn;
    UnitState state;
    typename ThePass::Work work;
    ptx::Shared sums, operand;

    __device__ int phase() const { return turn & (ThePass::kPhases - 1); }
  };

  __device__ Job Ready(int index, int tile, int turn, const Input& input) {
    Job job = {index, tile, turn, State(tile)};
    job.work = pass_.Prepare(job.phase(), input, job.state);
    job.sums = ptx::Now(channel_.Sums(tile) + sums_);
    job.operand = ptx::Now(channel_.Operand(tile, turn + 1) + operand_);
    return job;
  }

  // Returns the next.
  __device__ Job RunJob(Job job, int turns) {
    const int tile = TheChannel::kSingle ? 0 : job.tile;
    channel_.AwaitSums(tile);
    AddSums(job.sums, job.work.sums);
    Put(pass_.Step(job.phase(), job.work, job.state), job.operand);
    if (job.turn + 1 < turns) channel_.Send(tile, job.turn + 1);
    ptx::AwaitCopies<kAhead - 2>();
    const Input input = ReadInput(job.index + 1);
    pass_.Write(job.phase(), job.work, job.state);
    State(tile) = job.state;
    Prefetch(job.index);
    channel_.Collect(tile, job.turn + 1, turns);
    const bool last = tile + 1 == channel_.tiles();
    return Ready(job.index + 1, last ? 0 : tile + 1, job.turn + last, input);
  }

  __device__ int Rank(int tile) const { return rank_ + tile * at_.columns; }
  __device__ bool HasSequence(int tile) const { return Rank(tile) < batch_; }

  __device__ UnitState& State(int tile) {
    if (TheChannel::kSingle) return only_state_;
    return ptx::At<UnitState>(channel_.base() + SharedLayout::kStates +
                              (tile * kCellThreads + CellIndex()) * sizeof(UnitState));
  }
  __device__ ptx::Shared InputOf(int job) const {
    return inputs_ + (job & (kAhead - 1)) * kCellThreads * sizeof(Input);
  }

  // By words: nvcc 13.0 does not finish compiling a plain assignment here.
  __device__ Input ReadInput(int job) const {
    uint2 words[sizeof(Input) / sizeof(uint2)];
#pragma unroll
    for (int i = 0; i < sizeof(Input) / sizeof(uint2); ++i)
      words[i] = ptx::LoadWords(InputOf(job) + i * sizeof(uint2));
    Input input;
    memcpy(&input, words, sizeof(input));
    return input;
  }

  // Starts to load the next job that has not been started, into the place that `job` has left.
  __device__ void Prefetch(int job) {
    const int rank = Rank(next_tile_);
    pass_.Fetch(rank < next_row_.running ? next_row_.first_token + rank : kNoToken,
                ptx::At<Input>(InputOf(job)),
                [](auto* to, const auto* from) { ptx::CopyAsync(to, from); });
    if (TheChannel::kSingle || ++next_tile_ == channel_.tiles()) {
      next_tile_ = 0;
      next_row_ = StepAt(channel_.base(), pass_.StepOf(++next_turn_, steps_));
    }
    ptx::CommitCopies();
  }

  __device__ void AddSums(ptx::Shared from, Sums& sums) const {
    constexpr int kAtOnce = SplitsAtOnce(sizeof(Sums) / sizeof(float));
#pragma unroll
    for (int first = 0; first < kProductWarps; first += kAtOnce) {
      if (first > 0 && first >= splits_) break;
      Sums parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) parts[i] = ptx::At<Sums>(from + (first + i) * split_bytes_);
#pragma unroll
      for (int gap = kAtOnce / 2; gap > 1; gap /= 2) {
#pragma unroll
        for (int i = 0; i < gap; ++i) parts[i] += parts[i + gap];
      }
      (sums += parts[0]) += parts[1];
    }
  }

  __device__ void Put(const typename ThePass::Sends& sends, ptx::Shared to) const {
#pragma unroll
    for (int nth = 0; nth < kSends; ++nth) {
      if (rank_ != kNoRank) ptx::At<Operand>(to + nth * send_bytes_) = sends[nth];
    }
  }

  __device__ int OperandByte() const {
    const int byte = OperandIndex(unit_, kSends) * sizeof(Operand);
    return (byte / kPacketBytes * at_.column_stride + column_) * kPacketBytes + byte % kPacketBytes;
  }

  const Geometry& at_;
  const TheChannel& channel_;
  const int batch_, steps_, column_, unit_;
  ThePass pass_;
  const int rank_;  // In the first tile.
  const int splits_ = ptx::Kept(at_.splits);
  // Places in shared memory, and the gaps between a unit's values there.
  const int operand_ = OperandByte();
  const int send_bytes_ = ptx::Kept(kUnitGroup * int{sizeof(Operand)} * at_.column_stride);
  const int sums_ = min(column_, at_.columns - 1) * at_.row_stride * sizeof(float) +
                    unit_ % at_.units * sizeof(Sums);
  const int split_bytes_ = ptx::Kept(at_.columns * at_.row_stride * int{sizeof(float)});
  const ptx::Shared inputs_ = channel_.base() + SharedLayout::kInputs + CellIndex() * sizeof(Input);

  UnitState only_state_;
  int next_turn_ = 0, next_tile_ = 0;
  StepRow next_row_ = StepAt(channel_.base(), pass_.StepOf(0, steps_));
};

template <typename Element, Pass kPass>
__device__ __forceinline__ void RunCells(const PersistentArguments& in, int steps, int turns) {
  VisitChannel(in, [&]<typename TheChannel>(const TheChannel& channel) {
    const int first = ptx::Kept(CellIndex());
    const int end = ptx::Kept(turns);
    if (first < channel.working_threads()) {
      VisitCell<Element>(
          in.recurrence.problem.cell, [&]<typename Equations>(const Equations& equations) {
            CellThread<PassOf<kPass, Equations, Element>, TheChannel>(in, channel, equations, steps)
                .Run(end);
          });
    } else if (channel.idle_warps_fetch()) {
      channel.FetchAll(end);
    } else if (first < channel.cell_threads()) {
#pragma unroll 1
      for (int turn = 0; turn <= end; ++turn) {
#pragma unroll 1
        for (int tile = 0; tile < channel.tiles(); ++tile) {
          if (turn < end) channel.Send(tile, turn, /*working=*/false);
          channel.Collect(tile, turn, end);
        }
      }
    }
    channel.Close();
  });
}

template <typename Element, Pass kPass>
__global__ void __launch_bounds__(kBlockThreads, 1)
    Recur(const __grid_constant__ PersistentArguments in) {
  using Operand = std::conditional_t<kPass == Pass::kForward, Element, GradientOf<Element>>;
  const int steps = SetUp(in);
  if (steps == 0) return;  // A last launch may have more teams than sequences for them.
  const int turns = in.recurrence.problem.turns(steps);
  if (ptx::Kept(threadIdx.x) < kProductWarps * kWarp) {
    ptx::TakeRegisters<168>();
    RunProducts<Operand>(in, turns);
  } else {
    ptx::GiveUpRegisters<88>();
    RunCells<Element, kPass>(in, steps, turns);
  }
}

}  // namespace

const void* PersistentKernel(const Problem& problem) {
  return VisitKernel(problem, []<typename Element>(Element, auto pass) {
    return reinterpret_cast<const void*>(Recur<Element, decltype(pass)::value>);
  });
}

}  // namespace rondo::cuda
