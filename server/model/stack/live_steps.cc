#include "server/model/stack/live_steps.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>
#include <utility>
#include <vector>

#include "engine/arena.h"

namespace rondo {
namespace {

constexpr int kMostSteps = StepArguments::kMostSteps;
constexpr int32_t kNoSlot = StreamRow::kNoSlot;
// The last part of the arena is for calls that found no room when they came.
constexpr int64_t kLateShare = 4;

// Of x and y in the arena.
DType TypeOf(const Call& call) {
  return call.reply_type == DType::kF64 ? DType::kF32 : call.reply_type;
}

}  // namespace

// Its block has x, then y, and then the exported states.
class LiveSteps::Rows final : public StagedCall {
 public:
  // A row's first step, or a later one. Its states' rows are yet to be looked up.
  struct Step {
    uint32_t x, y;
    int32_t row;   // Of the call.
    int32_t slot;  // Where the row reads and writes that slot. Otherwise kNoSlot.
  };

  Reply TakeReply() override {
    Reply reply{.states = std::string(reinterpret_cast<const char*>(states), state_bytes)};
    if (y_shape) {
      Tensor& tensor = reply.tensors["y"] = {reply_type, *std::move(y_shape)};
      const int64_t count = Elements(tensor.shape);
      tensor.bytes.resize_and_overwrite(count * SizeOf(reply_type), [&](char* to, size_t) {
        Convert(y, type, to, reply_type, count);
        return count * SizeOf(reply_type);
      });
    }
    block.reset();
    return reply;
  }

  HostArena::Block block;
  DType type = DType::kF32, reply_type = DType::kF32;
  std::optional<Shape> y_shape;
  std::byte *y = nullptr, *states = nullptr;
  int64_t bytes = 0, state_bytes = 0;

  std::array<std::vector<Step>, kMostSteps> steps;
  std::vector<int32_t> others;   // The rows that have no step, or no such slot.
  std::vector<int32_t> exports;  // Rows.
};

// The lists of one launch. A row whose state nothing else holds is written in place, since a launch
// runs whole or not at all. Any other writes a spare row, and its slot then moves there.
class LiveSteps::Launching {
 public:
  Launching(LiveSteps& owner, const std::array<int, kMostSteps>& counts, int exports)
      : table_(owner.table_), lease_(table_), base_(owner.step_.arena().base()) {
    const int total = std::ranges::fold_left(counts, 0, std::plus());
    rows_ = owner.backend_.Stage(DType::kI32, {total, sizeof(StepRow) / sizeof(int32_t)});
    exports_ = owner.backend_.Stage(DType::kI32, {exports, sizeof(StepExport) / sizeof(int32_t)});
    arguments_.rows = next_[0] = rows_.row<StepRow>();
    for (int step = 1; step < kMostSteps; ++step) next_[step] = next_[step - 1] + counts[step - 1];
    std::ranges::copy(counts, arguments_.counts);
    arguments_.exports = next_export_ = exports_.row<StepExport>();
    arguments_.export_count = exports;
    arguments_.exported = reinterpret_cast<float*>(base_);
  }

  void Add(const Call& call, const Rows& rows) {
    first_.resize(call.batch());
    last_.resize(call.batch());
    // These go first, so that what they read is held, and so is not written in place.
    for (const int32_t row : rows.others) Move(call.RowAt(row), row, call.lengths[row] > 0);
    for (const auto [x, y, row, slot] : rows.steps[0]) {
      if (slot != kNoSlot) {
        first_[row] = last_[row] = table_.OwnRow(slot);
        if (last_[row] == kNoSlot) Move({.from = slot, .to = slot}, row, /*runs=*/true);
      }
      *next_[0]++ = {x, y, first_[row], last_[row]};
    }
    for (int step = 1; step < kMostSteps; ++step) {
      for (const Rows::Step& at : rows.steps[step])
        *next_[step]++ = {at.x, at.y, last_[at.row], last_[at.row]};
    }
    int64_t place = rows.states - base_;
    for (const int32_t row : rows.exports) {
      *next_export_++ = {last_[row], static_cast<uint32_t>(place / sizeof(float))};
      place += table_.bytes();
    }
  }

  // All but x and y.
  StepArguments Prepare(const StackSpec& spec) {
    lease_.Prepare();
    arguments_.h = table_.tensor(0);
    if (spec.c_size() > 0) arguments_.c = table_.tensor(spec.layers);
    arguments_.layer_stride = engine::Padded(spec.h_size());
    return arguments_;
  }

  void Commit() {
    for (const auto [slot, row] : moves_) lease_.Commit(slot, row);
  }

 private:
  void Move(const StreamRow& access, int32_t row, bool runs) {
    first_[row] = lease_.First({access.from, access.given, access.to});
    last_[row] = runs ? lease_.Spare() : first_[row];
    if (access.to != kNoSlot) moves_.emplace_back(access.to, last_[row]);
  }

  engine::StateTable& table_;
  engine::StateTable::Lease lease_;
  std::byte* base_;
  Staged rows_, exports_;
  StepArguments arguments_{};
  std::array<StepRow*, kMostSteps> next_{};
  StepExport* next_export_ = nullptr;
  std::vector<int32_t> first_, last_;  // The table's, for each row of the latest call.
  std::vector<std::pair<int32_t, int32_t>> moves_;
};

void LiveSteps::Stage(Call& call) const {
  const auto is_y = [](const auto& output) { return output.first == "y"; };
  if (call.stream_rows.empty() || call.pass != Pass::kForward || call.gives_state ||
      call.batch() > step_.max_batch() || std::ranges::max(call.lengths) > kMostSteps ||
      !std::ranges::all_of(call.outputs, is_y)) {
    return;
  }
  const auto rows = std::make_shared<Rows>();
  rows->most_rows = step_.max_batch();
  const int64_t size = step_.arena().size();
  if (Write(call, *rows, size - size / kLateShare) || rows->bytes <= size / kLateShare)
    call.staged = rows;
}

bool LiveSteps::Write(const Call& call, Rows& rows, int64_t end) const {
  rows.type = TypeOf(call);
  rows.reply_type = call.reply_type;
  if (!call.outputs.empty()) rows.y_shape = call.outputs.begin()->second;
  const TensorView* x = call.token_ids ? nullptr : call.input("x");
  const int64_t x_count = x ? Elements(x->shape) : 0;
  const int64_t y_count = rows.y_shape ? Elements(*rows.y_shape) : 0;
  const int64_t x_bytes = HostArena::Padded(x_count * SizeOf(rows.type));
  const int64_t y_bytes = HostArena::Padded(y_count * SizeOf(rows.type));
  rows.state_bytes =
      std::ranges::count(call.stream_rows, true, &StreamRow::exported) * table_.bytes();
  rows.bytes = x_bytes + y_bytes + rows.state_bytes;
  rows.block = step_.arena().Take(rows.bytes, end);
  if (!rows.block) return false;
  rows.y = rows.block.get() + x_bytes;
  rows.states = rows.y + y_bytes;
  if (x != nullptr) Convert(x->bytes.data(), x->type, rows.block.get(), rows.type, x_count);
  ListRows(call, rows);
  // The block has had other callers' values.
  int64_t written = 0;
  for (const auto& step : std::span(rows.steps).first(model_.signature.last_step ? 1 : kMostSteps))
    written += std::ssize(step);
  if (written * model_.stack().output_size() != y_count) std::memset(rows.y, 0, y_bytes);
  return true;
}

void LiveSteps::ListRows(const Call& call, Rows& rows) const {
  const int64_t inputs = model_.stack().input_size(), outputs = model_.stack().output_size();
  const std::byte* base = step_.arena().base();
  const int64_t x = (rows.block.get() - base) / SizeOf(rows.type);
  const int64_t y = (rows.y - base) / SizeOf(rows.type);
  const TensorView* ids = call.token_ids ? call.input("x") : nullptr;
  rows.steps[0].reserve(call.batch());
  for (int32_t index = 0; index < call.batch(); ++index) {
    const StreamRow& row = call.stream_rows[index];
    const int64_t length = call.lengths[index];
    const int32_t slot = row.from == row.to && length > 0 ? row.to : kNoSlot;
    if (slot == kNoSlot) rows.others.push_back(index);
    if (row.exported) rows.exports.push_back(index);
    for (int64_t step = 0, at = row.first; step < length; ++step, ++at) {
      rows.steps[step].push_back(
          {static_cast<uint32_t>(ids ? ids->IntegerAt(at) * inputs : x + at * inputs),
           static_cast<uint32_t>(y + (model_.signature.last_step ? row.chunk : at) * outputs),
           index, slot});
    }
  }
}

bool LiveSteps::Launch(std::span<const Call* const> calls) {
  const auto rows_of = [](const Call* call) -> Rows& { return static_cast<Rows&>(*call->staged); };
  HostArena& arena = step_.arena();
  std::array<int, kMostSteps> counts{};
  int exports = 0;
  for (const Call* call : calls) {
    Rows& rows = rows_of(call);
    if (!rows.block && !Write(*call, rows, arena.size())) return false;
    for (int step = 0; step < kMostSteps; ++step)
      counts[step] += static_cast<int>(rows.steps[step].size());
    exports += static_cast<int>(rows.exports.size());
  }
  Launching launching(*this, counts, exports);
  for (const Call* call : calls) launching.Add(*call, rows_of(call));
  const BareStack& stack = model_.stack();
  StepArguments arguments = launching.Prepare(stack.spec);
  const DType type = TypeOf(*calls[0]);
  arguments.x =
      calls[0]->token_ids ? embedding_ : Matrix{arena.base(), type, 1, stack.input_size()};
  arguments.y = {arena.base(), type, 1, stack.output_size()};
  step_.Run(arguments);
  if (backend_.ok()) launching.Commit();
  return true;
}

}  // namespace rondo
