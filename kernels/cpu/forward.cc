// A step goes block by block: every gate's products for some units of some sequences, and at once
// the cell, while those sums are in the cache. Steps with few sequences share one input product,
// which then reads its weights once for all of them.
#include <algorithm>
#include <cstring>

#include "kernels/cpu/lone_sequence.h"
#include "kernels/cpu/passes.h"

namespace rondo::cpu {
namespace {

// The most tokens of several steps in one input product.
constexpr int64_t kGroupTokens = Team::kBlockRows;

class ForwardPass {
 public:
  ForwardPass(rondo::Backend& backend, const Team& team, const PackedLayer& layer,
              const ForwardArguments& arguments)
      : team_(team),
        kernels_(team.kernels()),
        layer_(layer),
        cell_(layer.spec.cell),
        size_(layer.spec.hidden_size),
        arguments_(arguments),
        window_(arguments.window) {
    if (layer.quantized()) {
      const int64_t rows = std::min(std::max(window_.batch(), kGroupTokens), window_.tokens());
      x_bytes_ =
          backend.Allocate(DType::kF32, {rows, OddLines(QuantizedWords(arguments.x.columns))});
      h_bytes_ = backend.Allocate(
          DType::kF32,
          {window_.batch(), OddLines(QuantizedWords(std::max(size_, layer.spec.h_size())))});
      if (cell_ == Cell::kGruResetBefore)
        reset_bytes_ = backend.Allocate(DType::kF32, {h_bytes_.rows, h_bytes_.columns});
    }
    if (arguments.tape != nullptr) return;
    const bool whole_rows = cell_ == Cell::kGruResetBefore || layer.projected();
    const int64_t tokens =
        std::max(whole_rows ? window_.batch() : 0, window_.steps() > 1 ? kGroupTokens : 0);
    short_tape_ = backend.Allocate(
        DType::kF32, {std::min(tokens, window_.tokens()), layer.Tape(nullptr, 0).stride});
    block_rows_ = whole_rows ? 0 : std::min(window_.batch(), Team::kBlockRows);
    block_slots_ = backend.Allocate(
        DType::kF32,
        {team.size() * block_rows_, OddLines(CountSlots(cell_) * team.block_columns())});
  }

  void Run() const {
    for (int64_t first = 0, end = 1; first < window_.steps(); first = end++) {
      const int64_t start = window_.offset(first);
      while (end < window_.steps() && window_.offset(end + 1) - start <= kGroupTokens) ++end;
      const int64_t tokens = window_.offset(end) - start;
      const bool grouped = end - first > 1;
      Matrix tape;
      if (arguments_.tape != nullptr) {
        tape = layer_.Tape(arguments_.tape, window_.tokens()).Rows(start, tokens);
      } else if (grouped || block_rows_ == 0) {
        tape = layer_.Tape(short_tape_.data, tokens);
      }
      if (grouped) MultiplyInputs(Operand(arguments_.x.Rows(start, tokens), x_bytes_), tape);
      for (int64_t t = first; t < end; ++t) {
        const int64_t row = window_.offset(t) - start;
        if (t > 0 && t + 1 < end && window_.batch(t - 1) == 1 && SuitsLoneSequence(layer_)) {
          RunLoneSequence(team_, layer_, tape.Rows(row, end - t),
                          arguments_.y.Rows(window_.offset(t - 1), end - t + 1),
                          arguments_.state.c.Rows(0, 1));
          KeepLastStates(end - 1);
          break;
        }
        RunStep(t, grouped, tape.Rows(row, window_.batch(t)));
      }
    }
  }

 private:
  struct Step {
    Matrix h;     // From before the step.
    Matrix tape;  // Nothing, where each block has its slots to itself.
    bool backwards;
    // The products' operands. There is no x where the tape has the input products already.
    Matrix x_operand, h_operand, reset_operand;
  };

  // The left-hand side of a product. An int8 layer makes it in `room`.
  Matrix Operand(const Matrix& values, const Matrix& room) const {
    if (!layer_.quantized()) return values;
    const Matrix bytes = room.Rows(0, values.rows).Columns(0, QuantizedWords(values.columns));
    kernels_.quantize(values, bytes);
    return bytes;
  }

  static Matrix SlotOf(const Slots& slots, int slot) {
    Matrix matrix = slots.first;
    matrix.data = matrix.row() + slot * slots.spacing;
    return matrix;
  }

  Slots SlotsOf(const Matrix& tape, int worker, const Block& block) const {
    if (tape.data != nullptr) return {block.Of(tape), size_};
    return {Block{worker * block_rows_, block.rows, 0, block.columns}.Of(block_slots_),
            team_.block_columns()};
  }

  void MultiplyInput(const Matrix& x, int gate, const Block& block, const Slots& slots) const {
    kernels_.multiply({block.RowsOf(x), layer_.input[gate], block.column,
                       block.Of(layer_.biases, gate * size_), SlotOf(slots, gate)});
  }

  void MultiplyInputs(const Matrix& x, const Matrix& tape) const {
    team_.ForBlocks({x.rows, size_}, Gates(cell_) * x.columns, false,
                    [&](int worker, const Block& block) {
                      for (int gate = 0; gate < Gates(cell_); ++gate) {
                        MultiplyInput(x, gate, block, SlotsOf(tape, worker, block));
                      }
                    });
  }

  void MultiplyGate(const Step& step, int gate, const Block& block, const Slots& slots) const {
    if (step.x_operand.data != nullptr) MultiplyInput(step.x_operand, gate, block, slots);
    const bool apart = cell_ == Cell::kGru && gate == 2;
    const bool reset = cell_ == Cell::kGruResetBefore && gate == 2;
    kernels_.multiply({block.RowsOf(reset ? step.reset_operand : step.h_operand),
                       layer_.recurrent[gate], block.column,
                       apart ? block.Of(layer_.biases, 3 * size_) : SlotOf(slots, gate),
                       SlotOf(slots, apart ? 3 : gate)});
  }

  // Multiplies for the gates from `first` up to `end`, and then calls `finish`.
  void RunGates(const Step& step, int first, int end, const Matrix& hidden,
                const auto& finish) const {
    const Matrix& carried = cell_ == Cell::kLstm ? arguments_.state.c : step.h;
    team_.ForBlocks(
        {hidden.rows, size_}, (end - first) * (step.x_operand.columns + step.h_operand.columns),
        step.backwards, [&](int worker, const Block& block) {
          const Slots slots = SlotsOf(step.tape, worker, block);
          for (int gate = first; gate < end; ++gate) {
            MultiplyGate(step, step.backwards ? first + end - 1 - gate : gate, block, slots);
          }
          finish(ForwardBlock{slots, block.Of(carried), block.Of(hidden)});
        });
  }

  void RunStep(int64_t t, bool grouped, const Matrix& tape) const {
    const int64_t rows = window_.batch(t);
    const Matrix y = arguments_.y.Rows(window_.offset(t), rows);
    Step step{
        t == 0 ? arguments_.state.h.Rows(0, rows) : arguments_.y.Rows(window_.offset(t - 1), rows),
        tape, t % 2 == 1};
    if (!grouped) step.x_operand = Operand(arguments_.x.Rows(window_.offset(t), rows), x_bytes_);
    step.h_operand = Operand(step.h, h_bytes_);
    const Matrix hidden = layer_.projected() ? layer_.Unprojected(tape) : y;
    const int early_gates = cell_ == Cell::kGruResetBefore ? 1 : 0;
    if (early_gates > 0) {
      RunGates(step, 0, early_gates, hidden, kernels_.reset);
      step.reset_operand = Operand(layer_.Slot(tape, 3), reset_bytes_);
    }
    RunGates(step, early_gates, Gates(cell_), hidden,
             [&](const ForwardBlock& block) { kernels_.advance(cell_, block); });
    if (layer_.projected())
      team_.Multiply({.a = Operand(hidden, h_bytes_), .b = layer_.projection, .to = y});
    KeepLastStates(t);
  }

  // Copies h into the state of the sequences that end at step `t`.
  void KeepLastStates(int64_t t) const {
    const int64_t going_on = t + 1 < window_.steps() ? window_.batch(t + 1) : 0;
    const Matrix last =
        arguments_.y.Rows(window_.offset(t) + going_on, window_.batch(t) - going_on);
    if (!last.empty()) std::memcpy(arguments_.state.h.row(going_on), last.data, last.bytes());
  }

  const Team& team_;
  const InstructionSet& kernels_;
  const PackedLayer& layer_;
  Cell cell_;
  int64_t size_;
  const ForwardArguments& arguments_;
  const Window& window_;

  // Without a tape, these stand in for it: the first for a group of steps, and for a step that
  // multiplies by whole rows of it; the second with `block_rows_` for each worker's current block.
  Buffer short_tape_, block_slots_;
  int64_t block_rows_ = 0;
  Buffer x_bytes_, h_bytes_, reset_bytes_;  // For an int8 layer's operands.
};

}  // namespace

void RunForward(rondo::Backend& backend, const Team& team, const PackedLayer& layer,
                const ForwardArguments& arguments) {
  const ForwardPass pass(backend, team, layer, arguments);
  if (backend.ok()) pass.Run();
}

}  // namespace rondo::cpu
