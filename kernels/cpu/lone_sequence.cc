#include "kernels/cpu/lone_sequence.h"

#include <algorithm>

namespace rondo::cpu {
namespace {

// Narrower blocks would save more traffic, but have too few sums to keep the multipliers busy.
constexpr int64_t kBlockUnits = 64;

struct Step {
  const InstructionSet& kernels;
  const PackedLayer& layer;
  const Matrix& tape;
  const Matrix& h;
  const Matrix& c;
  int64_t t;

  // Adds what the units from `first` up to `end` give the block, in `steps` steps from this one on.
  void Multiply(Block block, int64_t first, int64_t end, int64_t steps) const {
    if (first == end || steps == 0) return;
    block.rows = steps;
    const Matrix a = Block{t, steps, first, end - first}.Of(h);
    const Cell cell = layer.spec.cell;
    for (int gate = 0; gate < Gates(cell); ++gate) {
      const int slot = cell == Cell::kGru && gate == 2 ? 3 : gate;
      const Matrix sums = block.Of(tape, slot * h.columns);
      kernels.multiply(
          {a, layer.recurrent[gate].Rows(first, end - first), block.column, sums, sums});
    }
  }

  void Run(const Block& share) const {
    const bool backwards = t % 2 == 1;
    const int64_t with_earlier_blocks = t + 1 < tape.rows ? 2 : 1;
    const int64_t with_later_blocks = t == 0 ? 1 : 0;
    const int64_t share_end = share.column + share.columns;
    const int64_t count = DivideUp(share.columns, kBlockUnits);
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t first = share.column + (backwards ? count - 1 - turn : turn) * kBlockUnits;
      const int64_t end = std::min(first + kBlockUnits, share_end);
      const Block block{t, 1, first, end - first};
      Multiply(block, first, end, 1);
      Multiply(block, 0, share.column, 1);
      Multiply(block, share_end, h.columns, 1);
      Multiply(block, share.column, first, backwards ? with_later_blocks : with_earlier_blocks);
      Multiply(block, end, share_end, backwards ? with_earlier_blocks : with_later_blocks);
      const Matrix carried =
          layer.spec.cell == Cell::kLstm ? c.Columns(first, end - first) : block.Of(h);
      kernels.advance(layer.spec.cell,
                      {{block.Of(tape), h.columns}, carried, block.Of(h, h.stride)});
    }
  }
};

}  // namespace

bool SuitsLoneSequence(const PackedLayer& layer) {
  return layer.spec.hidden_size > kBlockUnits && !layer.projected() && !layer.quantized() &&
         layer.spec.cell != Cell::kGruResetBefore;
}

void RunLoneSequence(const Team& team, const PackedLayer& layer, const Matrix& tape,
                     const Matrix& h, const Matrix& c) {
  for (int64_t t = 0; layer.spec.cell == Cell::kGru && t < tape.rows; ++t) {
    std::copy_n(layer.Slot(layer.biases, 3).row(), h.columns, layer.Slot(tape, 3).row(t));
  }
  for (int64_t t = 0; t < tape.rows; ++t) {
    const Step step{team.kernels(), layer, tape, h, c, t};
    team.ForShares({1, h.columns}, layer.spec.gates_size(),
                   [&](int /*worker*/, const Block& share) { step.Run(share); });
  }
}

}  // namespace rondo::cpu
