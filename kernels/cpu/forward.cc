// A step goes block by block: every gate's products for some units of some sequences, and at once
// the cell, while those sums are in the cache. Steps with few sequences share one input product,
// which then reads its weights once for all of them.
//
// Where it pays, each worker takes some sequences through all steps, and waits for no other.
#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/lone_sequence.h"
#include "kernels/cpu/passes.h"

namespace rondo::cpu {
namespace {

// The most tokens of several steps in one input product.
constexpr int64_t kGroupTokens = Team::kBlockRows;

// Consecutive sequences.
struct Ranks {
  int64_t first, count;
};

class ForwardPass {
 public:
  ForwardPass(rondo::Backend& backend, const Team& team, const PackedLayer& layer,
              const ForwardArguments& arguments, Ranks ranks)
      : team_(team),
        kernels_(team.kernels()),
        layer_(layer),
        cell_(layer.spec.cell),
        size_(layer.spec.hidden_size),
        arguments_(arguments),
        window_(arguments.window),
        ranks_(ranks),
        state_(arguments.state.Rows(ranks.first, ranks.count)),
        group_tokens_(ranks.count == window_.batch() && window_.steps() > 1 ? kGroupTokens : 0) {
    if (layer.quantized()) {
      const int64_t rows = std::min(std::max(ranks.count, group_tokens_), window_.tokens());
      x_bytes_ =
          backend.Allocate(DType::kF32, {rows, OddLines(QuantizedWords(arguments.x.columns))});
      h_bytes_ = backend.Allocate(
          DType::kF32,
          {ranks.count, OddLines(QuantizedWords(std::max(size_, layer.spec.h_size())))});
      if (cell_ == Cell::kGruResetBefore)
        reset_bytes_ = backend.Allocate(DType::kF32, {h_bytes_.rows, h_bytes_.columns});
    }
    if (arguments.tape != nullptr) return;
    const bool whole_rows = cell_ == Cell::kGruResetBefore || layer.projected();
    const int64_t tokens = std::max(whole_rows ? ranks.count : 0, group_tokens_);
    short_tape_ = backend.Allocate(
        DType::kF32, {std::min(tokens, window_.tokens()), layer.Tape(nullptr, 0).stride});
    block_rows_ = whole_rows ? 0 : std::min(ranks.count, Team::kBlockRows);
    block_slots_ = backend.Allocate(
        DType::kF32,
        {team.size() * block_rows_, OddLines(CountSlots(cell_) * team.block_columns())});
  }

  void Run() const {
    for (int64_t first = 0, end = 1; Batch(first) > 0; first = end++) {
      const int64_t start = Offset(first);
      while (end < window_.steps() && Offset(end + 1) - start <= group_tokens_) ++end;
      const bool grouped = end - first > 1;
      const int64_t tokens = grouped ? Offset(end) - start : Batch(first);
      Matrix tape;
      if (arguments_.tape != nullptr) {
        tape = layer_.Tape(arguments_.tape, window_.tokens()).Rows(start, tokens);
      } else if (grouped || block_rows_ == 0) {
        tape = layer_.Tape(short_tape_.data, tokens);
      }
      if (grouped) MultiplyInputs(Operand(arguments_.x.Rows(start, tokens), x_bytes_), tape);
      for (int64_t t = first; t < end; ++t) {
        const int64_t row = Offset(t) - start;
        if (t > 0 && t + 1 < end && Batch(t - 1) == 1 && SuitsLoneSequence(layer_)) {
          RunLoneSequence(team_, layer_, tape.Rows(row, end - t),
                          arguments_.y.Rows(Offset(t - 1), end - t + 1), state_.c.Rows(0, 1));
          KeepLastStates(end - 1);
          break;
        }
        RunStep(t, grouped, tape.Rows(row, Batch(t)));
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

  // A step's first token of this pass, and how many it has.
  int64_t Offset(int64_t t) const { return window_.offset(t) + ranks_.first; }
  int64_t Batch(int64_t t) const {
    if (t == window_.steps()) return 0;
    return std::clamp<int64_t>(window_.batch(t) - ranks_.first, 0, ranks_.count);
  }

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

  void MultiplyInput(const Matrix& x, int gate, const Block& block, const Slots& slots,
                     const Panels* next) const {
    kernels_.multiply({block.RowsOf(x), layer_.input[gate], block.column,
                       block.Of(layer_.biases, gate * size_), SlotOf(slots, gate), false, next});
  }

  void MultiplyInputs(const Matrix& x, const Matrix& tape) const {
    team_.ForBlocks({x.rows, size_}, Gates(cell_) * x.columns, false,
                    [&](int worker, const Block& block) {
                      for (int gate = 0; gate < Gates(cell_); ++gate) {
                        MultiplyInput(x, gate, block, SlotsOf(tape, worker, block),
                                      gate + 1 < Gates(cell_) ? &layer_.input[gate + 1] : nullptr);
                      }
                    });
  }

  void MultiplyGate(const Step& step, int gate, const Block& block, const Slots& slots,
                    const Panels* next) const {
    if (step.x_operand.data != nullptr)
      MultiplyInput(step.x_operand, gate, block, slots, &layer_.recurrent[gate]);
    const bool apart = cell_ == Cell::kGru && gate == 2;
    const bool reset = cell_ == Cell::kGruResetBefore && gate == 2;
    kernels_.multiply({block.RowsOf(reset ? step.reset_operand : step.h_operand),
                       layer_.recurrent[gate], block.column,
                       apart ? block.Of(layer_.biases, 3 * size_) : SlotOf(slots, gate),
                       SlotOf(slots, apart ? 3 : gate), false, next});
  }

  // Multiplies for the gates from `first` up to `end`, and then calls `finish`.
  void RunGates(const Step& step, int first, int end, const Matrix& hidden,
                const auto& finish) const {
    const Matrix& carried = cell_ == Cell::kLstm ? state_.c : step.h;
    const auto& leading = step.x_operand.data != nullptr ? layer_.input : layer_.recurrent;
    const auto gate = [&](int nth) { return step.backwards ? first + end - 1 - nth : nth; };
    team_.ForBlocks({hidden.rows, size_},
                    (end - first) * (step.x_operand.columns + step.h_operand.columns),
                    step.backwards, [&](int worker, const Block& block) {
                      const Slots slots = SlotsOf(step.tape, worker, block);
                      for (int nth = first; nth < end; ++nth) {
                        MultiplyGate(step, gate(nth), block, slots,
                                     nth + 1 < end ? &leading[gate(nth + 1)] : nullptr);
                      }
                      finish(ForwardBlock{slots, block.Of(carried), block.Of(hidden)});
                    });
  }

  void RunStep(int64_t t, bool grouped, const Matrix& tape) const {
    const int64_t rows = Batch(t);
    const Matrix y = arguments_.y.Rows(Offset(t), rows);
    Step step{t == 0 ? state_.h.Rows(0, rows) : arguments_.y.Rows(Offset(t - 1), rows), tape,
              t % 2 == 1};
    if (!grouped) step.x_operand = Operand(arguments_.x.Rows(Offset(t), rows), x_bytes_);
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
    const int64_t going_on = Batch(t + 1);
    const Matrix last = arguments_.y.Rows(Offset(t) + going_on, Batch(t) - going_on);
    if (!last.empty()) std::memcpy(state_.h.row(going_on), last.data, last.bytes());
  }

  const Team& team_;
  const InstructionSet& kernels_;
  const PackedLayer& layer_;
  Cell cell_;
  int64_t size_;
  const ForwardArguments& arguments_;
  const Window& window_;
  Ranks ranks_;
  State state_;
  int64_t group_tokens_;  // Zero where it has only some of a step's tokens.

  // Without a tape, these stand in for it: the first for a group of steps, and for a step that
  // multiplies by whole rows of it; the second with `block_rows_` for each worker's current block.
  Buffer short_tape_, block_slots_;
  int64_t block_rows_ = 0;
  Buffer x_bytes_, h_bytes_, reset_bytes_;  // For an int8 layer's operands.
};

// Apart, each worker reads all the weights in each step. That takes many rows to hide, unless they
// fit a core's own cache.
bool SuitsWorkersApart(const Team& team, const PackedLayer& layer, const Window& window) {
  constexpr int64_t kCachedBytes = 768 << 10, kManyRows = 32;
  const bool cached = layer.spec.parameters() * SizeOf(layer.input[0].type) <= kCachedBytes;
  return team.size() > 1 && window.steps() > 1 &&
         window.batch(window.steps() - 1) >= team.size() * (cached ? 2 : kManyRows);
}

// Parts with about as many tokens each.
std::vector<Ranks> SplitRanks(const Window& window, int parts) {
  const std::vector<int32_t> lengths = window.Lengths();
  std::vector<Ranks> all;
  int64_t rank = 0, tokens = 0;
  for (int part = 1; part <= parts; ++part) {
    const int64_t first = rank;
    while (tokens * parts < window.tokens() * part) tokens += lengths[rank++];
    all.push_back({first, rank - first});
  }
  return all;
}

}  // namespace

void RunForward(rondo::Backend& backend, const Team& team, const PackedLayer& layer,
                const ForwardArguments& arguments) {
  if (!SuitsWorkersApart(team, layer, arguments.window)) {
    const ForwardPass pass(backend, team, layer, arguments, {0, arguments.window.batch()});
    if (backend.ok()) pass.Run();
    return;
  }
  const Team alone = team.Alone();
  std::vector<ForwardPass> passes;
  passes.reserve(team.size());
  for (const Ranks ranks : SplitRanks(arguments.window, team.size()))
    passes.emplace_back(backend, alone, layer, arguments, ranks);
  if (backend.ok()) team.ForWorkers([&](int worker) { passes[worker].Run(); });
}

}  // namespace rondo::cpu
