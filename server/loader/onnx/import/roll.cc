// Makes one loop of the graph out of an iteration.
//
// The body is followed once, which gives its shapes. Then the few steps that need no earlier pass's
// data, such as the counter's arithmetic and the condition, are followed for every pass. That gives
// the count, proves that the shapes stay, and leaves tables that the loop reads a row at a time.
#include <algorithm>
#include <map>
#include <set>

#include "server/loader/onnx/import/iteration.h"

namespace rondo::onnx::lowering {
namespace {

// When a value of the body is computed. A step is no earlier than what it reads.
enum class Stage : uint8_t {
  kOnce,    // It is the same in every pass.
  kAhead,   // For all passes, before the loop.
  kWithin,  // In the loop.
};

// Whether its result is a view of its input, so that those of all passes are one view too.
bool Selects(const Step& step) {
  const std::string_view name = step.rule->name;
  return name == "Gather" || name == "Slice" || name == "SequenceAt" || name == "Squeeze" ||
         name == "Unsqueeze" || name == "Reshape";
}

bool AreAlike(const Item& a, const Item& b) {
  const auto *one = std::get_if<Array>(&a), *other = std::get_if<Array>(&b);
  return one != nullptr && other != nullptr && one->type == other->type &&
         one->value.shape() == other->value.shape();
}

class Roller {
 public:
  Roller(Evaluator& evaluator, const Iteration& iteration)
      : evaluator_(evaluator),
        b_(evaluator.emitter()),
        program_(evaluator.program()),
        iteration_(iteration),
        last_(FirstValues(evaluator, iteration)) {}

  std::optional<Outcome> Roll() {
    BeginPass(evaluator_, iteration_, 0, last_);
    evaluator_.Run(*iteration_.body);
    if (!PlaceInputs() || !PlaceSteps() || !ChooseSteps() || !FollowPasses() || count_ == 1)
      return std::nullopt;
    for (const auto& [id, rows] : rows_)
      stacks_[id] = {b_.Stack(rows, 0), ArrayOf(evaluator_[id]).type};
    std::erase_if(within_, [&](const Step* step) { return LiftProduct(*step); });
    EmitLoop();
    return Finish();
  }

 private:
  Stage StageOf(ValueId id) const { return stages_.contains(id) ? stages_.at(id) : Stage::kOnce; }

  // The step that appends a tensor to a carried sequence, where nothing else uses that sequence.
  const Step* AppendTo(const Iteration::Carried& carried) {
    const Block& body = *iteration_.body;
    const auto uses = [&](const std::vector<ValueId>& ids) {
      evaluator_.Count(1 + std::ssize(ids));
      return std::ranges::count(ids, carried.input) + std::ranges::count(ids, carried.output);
    };
    const Step* append = nullptr;
    int64_t count = uses(body.outputs);
    for (const Step& step : body.steps) {
      count += uses(step.inputs) + uses(step.captured);
      if (step.rule->name == "SequenceInsert" && step.input(0) == carried.input &&
          step.input(2) == kAbsent && step.outputs[0] == carried.output) {
        append = &step;
      }
    }
    return count == 2 ? append : nullptr;
  }

  bool PlaceInputs() {
    if (iteration_.counter != kAbsent) stages_[iteration_.counter] = Stage::kAhead;
    for (const auto& [id, all] : iteration_.scanned) stages_[id] = Stage::kAhead;
    stacked_ = iteration_.stacked;
    for (size_t index = 0; index < last_.size(); ++index) {
      const Iteration::Carried& carried = iteration_.carried[index];
      if (carried.input == carried.output) continue;
      if (const Step* append =
              std::holds_alternative<Sequence>(last_[index]) ? AppendTo(carried) : nullptr) {
        appended_[index] = append->input(1);
        stacked_.push_back(append->input(1));
        continue;
      }
      const bool is_condition = iteration_.conditional && index == 0;
      if (!is_condition && !AreAlike(last_[index], evaluator_[carried.output])) return false;
      const bool is_data = program_.is_data[carried.input];
      stages_[carried.input] = is_data ? Stage::kWithin : Stage::kAhead;
      (is_data ? carried_within_ : carried_ahead_).push_back(index);
    }
    return true;
  }

  // The latest stage among the values that the step needs as constants.
  Stage StageOfShapes(const Step& step) const {
    Stage stage = Stage::kOnce;
    for (size_t index = 0; index < step.inputs.size(); ++index) {
      if (Includes(step.rule->constant, index))
        stage = std::max(stage, StageOf(step.inputs[index]));
    }
    for (const ValueId id : step.blocks.empty() ? std::vector<ValueId>() : step.Reads()) {
      if (program_.sets_shape[id]) stage = std::max(stage, StageOf(id));
    }
    return stage;
  }

  bool PlaceSteps() {
    for (const Step& step : iteration_.body->steps) {
      const auto is_append = [&](const auto& entry) {
        return iteration_.carried[entry.first].output == step.outputs[0];
      };
      if (std::ranges::any_of(appended_, is_append)) continue;
      Stage stage = Stage::kOnce;
      bool reads_data = false;
      for (const ValueId id : step.Reads()) {
        stage = std::max(stage, StageOf(id));
        reads_data = reads_data || program_.is_data[id];
      }
      if (stage == Stage::kOnce) continue;
      const auto is_data = [&](ValueId id) { return program_.is_data[id]; };
      if (reads_data && !Selects(step) && std::ranges::any_of(step.outputs, is_data))
        stage = Stage::kWithin;
      const bool reshapes = StageOfShapes(step) != Stage::kOnce;
      if (stage == Stage::kAhead || reshapes) followed_.push_back(&step);
      if (stage == Stage::kWithin) within_.push_back(&step);
      for (const ValueId id : step.outputs) {
        if (id == kAbsent) continue;
        if (stage == Stage::kWithin && !is_data(id)) return false;
        stages_[id] = stage;
        if (reshapes) first_[id] = evaluator_.Counted(evaluator_[id]);
      }
    }
    return true;
  }

  // Keeps the steps in the loop whose elements are needed, and notes the tables that they read.
  bool ChooseSteps() {
    std::set<ValueId> needed(stacked_.begin(), stacked_.end());
    for (const size_t index : carried_within_) needed.insert(iteration_.carried[index].output);
    std::vector<const Step*> kept;
    for (auto step = within_.rbegin(); step != within_.rend(); ++step) {
      if (std::ranges::none_of((*step)->outputs,
                               [&](ValueId id) { return id != kAbsent && needed.contains(id); }))
        continue;
      if (StageOfShapes(**step) != Stage::kOnce) return false;
      for (const ValueId id : (*step)->Reads()) needed.insert(id);
      kept.push_back(*step);
    }
    within_.assign(kept.rbegin(), kept.rend());
    for (const ValueId id : needed) {
      if (StageOf(id) != Stage::kAhead) continue;
      if (!std::holds_alternative<Array>(evaluator_[id])) return false;
      rows_[id] = {};
    }
    return true;
  }

  // Values in the loop keep what they had in the first pass, of which only the shapes matter.
  bool FollowPasses() {
    for (; Continues(evaluator_, iteration_, count_, last_); ++count_) {
      if (count_ > 0) {
        BeginPass(evaluator_, iteration_, count_, last_);
        for (const Step* step : followed_) {
          evaluator_.Run(*step);
          for (const ValueId id : step->outputs) {
            if (first_.contains(id) && !AreAlike(first_[id], evaluator_[id])) return false;
          }
        }
      }
      evaluator_.Count(std::ssize(rows_));
      for (auto& [id, rows] : rows_) rows.push_back(ArrayOf(evaluator_[id]).value);
      for (const size_t index : carried_ahead_)
        last_[index] = evaluator_[iteration_.carried[index].output];
    }
    return true;
  }

  // A product of a table's row with one matrix is computed for all rows at once.
  bool LiftProduct(const Step& step) {
    if (step.rule->name != "MatMul" || !stacks_.contains(step.input(0)) ||
        StageOf(step.input(1)) != Stage::kOnce)
      return false;
    const Array rows = stacks_[step.input(0)];
    const Value& matrix = ArrayOf(evaluator_[step.input(1)]).value;
    if (matrix.rank() != 2) return false;
    b_.set_origin(step.origin);
    stacks_[step.outputs[0]] = {b_.Wrap(b_.MatMul(rows.value, matrix), rows.type), rows.type};
    return true;
  }

  void EmitLoop() {
    std::vector<ValueId> inputs, outputs, tables;
    std::vector<Value> first, scanned;
    for (const size_t index : carried_within_) {
      inputs.push_back(iteration_.carried[index].input);
      outputs.push_back(iteration_.carried[index].output);
      first.push_back(ArrayOf(last_[index]).value);
    }
    std::set<ValueId> read(outputs.begin(), outputs.end());
    for (const Step* step : within_) {
      for (const ValueId id : step->Reads()) read.insert(id);
    }
    for (const auto& [id, all] : stacks_) {
      if (!read.contains(id)) continue;
      tables.push_back(id);
      scanned.push_back(all.value);
    }
    for (const ValueId id : stacked_) {
      if (StageOf(id) == Stage::kWithin && !stacks_.contains(id)) outputs.push_back(id);
    }
    const auto body = [&](std::span<const Value> carried, std::span<const Value> slices) {
      for (size_t index = 0; index < inputs.size(); ++index)
        std::get<Array>(evaluator_[inputs[index]]).value = carried[index];
      for (size_t index = 0; index < tables.size(); ++index)
        std::get<Array>(evaluator_[tables[index]]).value = slices[index];
      for (const Step* step : within_) evaluator_.Run(*step);
      b_.set_origin(std::string(iteration_.origin));
      std::vector<Value> values;
      values.reserve(outputs.size());
      for (const ValueId id : outputs) values.push_back(ArrayOf(evaluator_[id]).value);
      return values;
    };
    const std::vector<Value> results = b_.Repeat(count_, first, scanned, body);
    for (size_t index = 0; index < results.size(); ++index) {
      const Array result{results[index], ArrayOf(evaluator_[outputs[index]]).type};
      if (index < inputs.size()) {
        last_[carried_within_[index]] = result;
      } else {
        stacks_[outputs[index]] = result;
      }
    }
  }

  Array StackOf(ValueId id) {
    if (stacks_.contains(id)) return stacks_[id];
    const Array& same = ArrayOf(evaluator_[id]);
    return {b_.Broadcast(same.value, Joined({{count_}, same.value.shape()})), same.type};
  }

  Outcome Finish() {
    for (const auto& [index, id] : appended_) {
      evaluator_.Count(count_);
      const Array all = StackOf(id);
      for (int64_t pass = 0; pass < count_; ++pass) {
        std::get<Sequence>(last_[index]).push_back({b_.At(all.value, 0, pass), all.type});
      }
    }
    Outcome outcome{std::move(last_)};
    for (const ValueId id : iteration_.stacked) outcome.stacks.push_back(StackOf(id));
    return outcome;
  }

  Evaluator& evaluator_;
  Emitter& b_;
  const Program& program_;
  const Iteration& iteration_;
  std::vector<Item> last_;  // Of each carried value.
  int64_t count_ = 0;
  std::map<ValueId, Stage> stages_;
  std::vector<size_t> carried_ahead_, carried_within_;
  std::map<size_t, ValueId> appended_;  // For a carried sequence, what each pass appends to it.
  std::vector<ValueId> stacked_;        // Those, and what the iteration stacks.
  std::vector<const Step*> followed_;   // For every pass.
  std::vector<const Step*> within_;
  std::map<ValueId, Item> first_;  // The first pass's, of values whose shapes could change.
  std::map<ValueId, std::vector<Value>> rows_;
  std::map<ValueId, Array> stacks_;
};

}  // namespace

std::optional<Outcome> Roll(Evaluator& evaluator, const Iteration& iteration) {
  return Roller(evaluator, iteration).Roll();
}

}  // namespace rondo::onnx::lowering
