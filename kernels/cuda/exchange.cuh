// How a tile's operand gets from the cell warps of a team's blocks to the product warps of each.
//
// Nothing is overwritten too early, because a block needs the others' operand of one turn before it
// can write its own for the next, and they write theirs only after reading the one before. So two
// copies suffice for what other blocks write, and one for what a block writes itself.
#pragma once

#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/recurrence.h"

namespace rondo::cuda {

// Among the cell threads.
__device__ inline int CellIndex() { return threadIdx.x - kProductWarps * kWarp; }

// With one tile, which is where latency matters most, far more is known when compiling.
template <Exchange kKind, bool kOneTile>
class Channel {
 public:
  static constexpr bool kSingle = kOneTile;

  // Cell threads without a unit and a column may help to exchange, unless there is one block.
  __device__ explicit Channel(const PersistentArguments& in, const Geometry& at)
      : ahead_(ptx::kHopper && !kOneTile && at.fetcher == Fetcher::kCopyEngine),
        idle_fetch_(kKind == Exchange::kGrid && !kOneTile && at.fetcher == Fetcher::kIdleWarps),
        base_(ptx::Kept(ptx::SharedMemory())),
        tiles_(ptx::Kept(at.tiles)),
        operands_(ptx::Kept(base_ + SharedLayout(at).operands)),
        operand_bytes_(ptx::Kept(at.operand_bytes)),
        sums_(ptx::Kept(base_ + SharedLayout(at).sums)),
        sums_bytes_(ptx::Kept(at.sums_bytes)),
        blocks_(ptx::Kept(at.blocks)),
        block_(ptx::Kept(blockIdx.x % at.blocks)),
        slice_bytes_(ptx::Kept(at.slice_bytes)),
        working_((at.units * at.columns + kWarp - 1) / kWarp * kWarp),
        at_sums_(ptx::Kept(at.row_warps * at.splits * kWarp + working_)),
        at_operand_(
            kKind == Exchange::kBlock
                ? at_sums_
                : ptx::Kept(at_sums_ - working_ + (idle_fetch_ ? kIdleThreads : kCellThreads))),
        mailbox_(static_cast<uint4*>(in.mailbox) + (blockIdx.y * gridDim.x + blockIdx.x) /
                                                       at.blocks *
                                                       (MailboxBytes(at) / kPacketBytes)) {}

  __device__ ptx::Shared base() const { return base_; }
  __device__ int tiles() const { return kOneTile ? 1 : tiles_; }
  __device__ int working_threads() const { return working_; }
  __device__ int cell_threads() const {
    return kKind == Exchange::kBlock ? working_ : kCellThreads;
  }

  __device__ bool idle_warps_fetch() const { return idle_fetch_; }

  __device__ ptx::Shared Operand(int tile, int turn) const {
    return operands_ + Copy(tile, turn) * operand_bytes_;
  }
  __device__ ptx::Shared Sums(int tile) const { return sums_ + tile * sums_bytes_; }

  // Product warps wait for the operand and announce the sums, for which working cell warps wait.
  __device__ void AwaitOperand(int tile, int turn) const {
    if (kKind == Exchange::kCluster) return ptx::WaitForPhase(Arrived(tile, turn), turn >> 1 & 1);
    if (kKind == Exchange::kGrid && ahead_) return ptx::WaitForPhase(Arrived(tile, turn), turn & 1);
    ptx::Sync(kOperandBarriers + tile, at_operand_);
  }
  __device__ void AnnounceSums(int tile) const { ptx::Arrive(kSumsBarriers + tile, at_sums_); }
  __device__ void AwaitSums(int tile) const { ptx::Sync(kSumsBarriers + tile, at_sums_); }

  // Cell threads call this once they have written their values into the block's slice.
  __device__ void Send(int tile, int turn, bool working = true) const {
    if (kKind == Exchange::kBlock) return ptx::Arrive(kOperandBarriers + tile, at_operand_);
    const ptx::Shared slice = Operand(tile, turn) + block_ * slice_bytes_;
    if (kKind == Exchange::kCluster) return SendToCluster(slice, tile, turn, working);
    if (idle_fetch_) return SendForIdleWarps(slice, tile, turn);
    ahead_ ? SendAndCount(slice, tile, turn, working) : SendToMailbox(slice, tile, turn);
  }

  // Cell threads call this after each Send. It collects from the mailbox what the product needs
  // after the tile that it is busy with, which with more than two tiles was sent long ago. With
  // more still, the copy engine fetches it a job ahead.
  __device__ void Collect(int tile, int turn, int turns) const {
    if (kKind != Exchange::kGrid || idle_fetch_) return;
    if (ahead_) {
      const int next = tile - (tiles() - 3);
      return FetchAhead(next < 0 ? next + tiles() : next, turn - (next < 0), turns);
    }
    tile -= max(tiles() - 2, 0);
    if (tile < 0) tile += tiles(), --turn;
    if (turn < 0 || turn >= turns) return;
    Fetch<kCellThreads>(tile, turn, CellIndex(), [&] {
      if (tiles() <= 2) mailbox::AwaitFlight(sent_at_);
    });
  }

  // All that Fetcher::kIdleWarps do. Once their block has sent, its product has read the operand.
  __device__ void FetchAll(int turns) const {
    const int own = CellIndex() - (kCellThreads - kIdleThreads);
#pragma unroll 1
    for (int turn = 0; turn < turns && own >= 0; ++turn) {
#pragma unroll 1
      for (int tile = 0; tile < tiles(); ++tile) {
        Fetch<kIdleThreads>(tile, turn, own, [&] {
          ptx::Sync(kSentBarriers + tile, working_ + kIdleThreads);
          mailbox::AwaitFlight(SentAt(tile));
        });
      }
    }
  }

  // A block's shared memory must outlive the copies from it.
  __device__ void Close() const {
    if (kKind == Exchange::kCluster) ptx::SyncCluster();
  }

 private:
  static constexpr int kSliceBarrier = 1;
  static constexpr int kOperandBarriers = 2;
  static constexpr int kSentBarriers = kOperandBarriers + kIdleTiles;
  static constexpr int kSumsBarriers = kOperandBarriers + kMaxTiles;

  __device__ static int Copy(int tile, int turn) {
    return kKind == Exchange::kCluster ? tile * 2 + (turn & 1) : tile;
  }
  __device__ ptx::Shared Arrived(int tile, int turn) const {
    return base_ + SharedLayout::kBarriers + Copy(tile, turn) * sizeof(uint64_t);
  }

  // The blocks that this warp sends to, in four bits each: those in which their ranks differ from
  // this block's. Blocks so pair off, and no two send to the same one at once.
  __device__ uint64_t Peers() const {
    uint64_t peers = 0;
    int next = senders_ - 1;
#pragma unroll 1
    for (int apart = 15; apart > 0; --apart) {
      if ((block_ ^ apart) >= blocks_) continue;
      if (next == sender_) peers = peers << 4 | apart;
      next = next == 0 ? senders_ - 1 : next - 1;
    }
    return peers;
  }

  // A warp's bulk copies leave one after another, so they are spread over the warps: the idle ones
  // where there are any, so that the working ones can go on at once.
  __device__ void SendToCluster(ptx::Shared slice, int tile, int turn, bool working) const {
    const int barrier = kOperandBarriers + tile;
    const ptx::Shared arrived = Arrived(tile, turn);
    if (working && has_idle_warps_) return ptx::Arrive(barrier, kCellThreads);
    ptx::Sync(barrier, kCellThreads);
    // In a working warp, this also waits for the last job's stores to global memory.
    ptx::FenceForBulkCopy();
    if (ptx::IsElected()) {
#pragma unroll 1
      for (uint64_t peers = peers_; peers != 0; peers >>= 4) {
        const int to = block_ ^ (peers & 15);
        ptx::BulkCopy(ptx::InBlock(slice, to), slice, slice_bytes_, ptx::InBlock(arrived, to));
      }
      if (sender_ == 0) ptx::ExpectBytes(arrived, (blocks_ - 1) * slice_bytes_);
    }
    __syncwarp();
  }

  __device__ int packets() const { return blocks_ * (slice_bytes_ >> 4); }
  __device__ uint4* Mailbox(int tile, int turn) const {
    return mailbox_ + tiles() * kCounterPackets + (tile * 2 + (turn & 1)) * packets();
  }
  // The slices of the tile that have been sent, less one.
  __device__ int* Counter(int tile) const {
    return reinterpret_cast<int*>(mailbox_ + tile * kCounterPackets);
  }

  __device__ uint32_t& SentAt(int tile) const {
    return ptx::At<uint32_t>(base_ + SharedLayout::kClocks + tile * sizeof(uint32_t));
  }

  __device__ void Post(ptx::Shared slice, int tile, int turn, int own, int threads) const {
    const int count = slice_bytes_ >> 4;
    uint4* to = Mailbox(tile, turn) + block_ * count;
    ptx::Sync(kSliceBarrier, threads);
    mailbox::Post(slice, to, count, turn, own, threads);
    __syncwarp();
  }

  __device__ void SendToMailbox(ptx::Shared slice, int tile, int turn) const {
    Post(slice, tile, turn, kCellThreads - 1 - CellIndex(), kCellThreads);
    sent_at_ = clock();
  }

  __device__ void SendForIdleWarps(ptx::Shared slice, int tile, int turn) const {
    Post(slice, tile, turn, CellIndex(), working_);
    if (CellIndex() == 0) SentAt(tile) = clock();
    __syncwarp();
    ptx::Arrive(kSentBarriers + tile, working_ + kIdleThreads);
  }

  template <int kThreads>
  __device__ void Fetch(int tile, int turn, int own, const auto& wait) const {
    const ptx::Shared to = ptx::Now(Operand(tile, turn) + own * kPacketBytes);
    const uint4* from = ptx::Now(Mailbox(tile, turn) + own);
    wait();
    if (own < packets()) mailbox::Poll<kThreads>(from, to, packets(), packets() - own, turn);
    __syncwarp();
    ptx::Arrive(kOperandBarriers + tile, at_operand_);
  }

  // A bulk copy is a weak read in the async proxy, so by PTX's memory model it may not race with a
  // store, and tags cannot stand in for an order. These two give it one. Each block stores its
  // slice, and adds to the counter with release semantics at the scope of the GPU. The thread that
  // fetches reads the full count with acquire semantics, and so synchronises with every addition,
  // since those form release sequences. Its proxy fence then orders the copy after the stores.
  // A copy is over before its place in the mailbox is written again: that takes this block's count
  // for the next turn, which comes after its product has waited for the copy.
  //
  // The last warp sends and the one before it fetches, so that each waits for one trip to memory.
  __device__ void SendAndCount(ptx::Shared slice, int tile, int turn, bool working) const {
    const bool sends = CellIndex() >= kCellThreads - kWarp;
    const int barrier = kOperandBarriers + tile, threads = min(working_ + kWarp, kCellThreads);
    if (!sends) return working ? ptx::Arrive(barrier, threads) : void();
    const int own = slice_bytes_ >> 4;
    uint4* to = Mailbox(tile, turn) + block_ * own;
    ptx::Sync(barrier, threads);
#pragma unroll 1
    for (int i = CellIndex() % kWarp; i < own; i += kWarp)
      to[i] = ptx::At<uint4>(slice + i * kPacketBytes);
    __syncwarp();
    if (ptx::IsElected()) ptx::CountAndRelease(Counter(tile));
    __syncwarp();
  }

  __device__ void FetchAhead(int tile, int turn, int turns) const {
    if (turn < 0 || turn >= turns || CellIndex() / kWarp != kCellThreads / kWarp - 2) return;
    if (ptx::IsElected()) {
      while (ptx::LoadAndAcquire(Counter(tile)) + 1 < (turn + 1) * blocks_) {
      }
      ptx::FenceForBulkLoad();
      const int bytes = packets() * kPacketBytes;
      ptx::ExpectBytes(Arrived(tile, turn), bytes);
      ptx::BulkLoad(Operand(tile, turn), Mailbox(tile, turn), bytes, Arrived(tile, turn));
    }
    __syncwarp();
  }

  const bool ahead_, idle_fetch_;
  const ptx::Shared base_;
  const int tiles_, operands_, operand_bytes_, sums_, sums_bytes_, blocks_, block_, slice_bytes_,
      working_;
  const int at_sums_, at_operand_;  // How many threads meet at those barriers.
  const bool has_idle_warps_ = ptx::Kept(working_) < kCellThreads;
  const int senders_ =
      ptx::Kept((has_idle_warps_ ? kCellThreads - working_ : kCellThreads) / kWarp);
  const int sender_ = ptx::Kept((kCellThreads - 1 - CellIndex()) / kWarp);
  const uint64_t peers_ = kKind == Exchange::kCluster ? ptx::Kept(Peers()) : 0;
  mutable int sent_at_ = 0;  // By the clock.
  uint4* const mailbox_;
};

template <typename Visitor>
__device__ __forceinline__ void VisitChannel(const PersistentArguments& in, const Visitor& visit) {
  const Geometry& at = in.geometry;
  if (at.exchange == Exchange::kBlock) return visit(Channel<Exchange::kBlock, true>(in, at));
  if (!ptx::kHopper || at.exchange == Exchange::kGrid) {
    if (at.tiles == 1) return visit(Channel<Exchange::kGrid, true>(in, at));
    return visit(Channel<Exchange::kGrid, false>(in, at));
  }
  if (at.tiles == 1) return visit(Channel<Exchange::kCluster, true>(in, at));
  visit(Channel<Exchange::kCluster, false>(in, at));
}

}  // namespace rondo::cuda
