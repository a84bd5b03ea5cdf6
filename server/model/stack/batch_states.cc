#include "server/model/stack/batch_states.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <ranges>
#include <utility>

#include "engine/arena.h"

namespace rondo {
namespace {

int64_t WidthOf(const StackSpec& spec, size_t state) {
  return state == 0 ? spec.h_size() : spec.c_size();
}

// Each tensor of the table begins at a multiple of this.
int64_t StrideOf(const StackSpec& spec) {
  return std::gcd(engine::Padded(spec.h_size()), engine::Padded(spec.c_size()));
}

}  // namespace

engine::StateTable MakeStateTable(Backend& backend, const StackSpec& spec) {
  std::vector<graph::Port> tensors(spec.layers, {"h", DType::kF32, {spec.h_size()}});
  if (spec.c_size() > 0) tensors.resize(2 * spec.layers, {"c", DType::kF32, {spec.c_size()}});
  return {backend, tensors};
}

BatchStates::BatchStates(Backend& backend, engine::StateTable& table, const StackSpec& spec,
                         std::span<const Call* const> calls, std::span<Reply> replies,
                         const Packing& packing)
    : backend_(backend), table_(table), spec_(spec), lease_(table) {
  if (std::ranges::all_of(calls, [](const Call* call) { return call->stream_rows.empty(); }))
    return;
  first_.assign(packing.batch(), kNoRow);
  last_ = first_;
  endings_.reserve(packing.batch());
  int64_t first = 0;
  for (const auto [call, reply] : std::views::zip(calls, replies)) {
    AddRows(*call, reply, packing, first);
    first += call->batch();
  }
}

void BatchStates::AddRows(const Call& call, Reply& reply, const Packing& packing, int64_t first) {
  const int64_t exports = std::ranges::count(call.stream_rows, true, &StreamRow::exported);
  exports_ += exports;
  reply.states.resize(exports * table_.bytes());
  char* next_export = reply.states.data();
  if (call.gives_state) gaps_ += call.batch();  // Its own h0 and c0 are its first states.
  for (int64_t index = 0; index < call.batch(); ++index) {
    const StreamRow row = call.RowAt(index);
    const int64_t rank = packing.rank(first + index);
    const int32_t from = lease_.First({row.from, row.given, row.to});
    if (!call.gives_state) first_[rank] = from;
    if (row.to == StreamRow::kNoSlot && !row.exported) continue;
    last_[rank] = lease_.Spare();
    endings_.push_back({rank, row.to, row.exported ? next_export : nullptr});
    if (row.exported) next_export += table_.bytes();
  }
}

void BatchStates::Prepare() {
  lease_.Prepare();
  if (table_.rows().size() / StrideOf(spec_) <= std::numeric_limits<int32_t>::max()) return;
  backend_.Record(
      Fail(Code::kResourceExhausted,
           "the states of this model's sequences are more than a table holds; close some"));
}

Matrix BatchStates::Layers(size_t state) const {
  const int64_t width = WidthOf(spec_, state), stride = StrideOf(spec_);
  const Matrix all = table_.rows();
  const int64_t before = state * spec_.layers * engine::Padded(spec_.h_size());
  const int64_t rows = all.empty() ? 0 : (all.size() - before - width) / stride + 1;
  return {all.Columns(before, width).data, DType::kF32, rows, width, stride};
}

std::vector<int32_t> BatchStates::RowsInLayers(size_t state, std::span<const int32_t> rows) const {
  const int64_t stride = StrideOf(spec_), per_row = table_.rows().columns / stride;
  const int64_t per_layer = engine::Padded(WidthOf(spec_, state)) / stride;
  std::vector<int32_t> indices;
  indices.reserve(spec_.layers * rows.size());
  for (int64_t layer = 0; layer < spec_.layers; ++layer) {
    for (const int32_t row : rows) {
      if (row != kNoRow) indices.push_back(static_cast<int32_t>(row * per_row + layer * per_layer));
    }
  }
  return indices;
}

std::vector<int32_t> BatchStates::RowsInBatch(std::span<const int32_t> rows) const {
  std::vector<int32_t> indices;
  for (int32_t at = 0; at < spec_.layers * std::ssize(rows); ++at) {
    if (rows[at % rows.size()] != kNoRow) indices.push_back(at);
  }
  return indices;
}

void BatchStates::Move(const State& state, std::span<const int32_t> rows, bool to_table) {
  const size_t gaps = std::ranges::count(rows, kNoRow);
  if (gaps == rows.size() || !backend_.ok()) return;
  const Buffer in_batch = gaps == 0 ? Buffer() : backend_.Upload(RowsInBatch(rows));
  Buffer in_table;
  for (const auto& [index, own] : std::views::enumerate(std::array{state.h, state.c})) {
    if (own.empty()) continue;
    if (index == 0 || own.columns != state.h.columns)
      in_table = backend_.Upload(RowsInLayers(index, rows));
    const Matrix from = to_table ? own : Layers(index), to = to_table ? Layers(index) : own;
    const Matrix from_rows = to_table ? in_batch : in_table,
                 to_rows = to_table ? in_table : in_batch;
    if (gaps == 0) {
      backend_.Copy(from, to, {from_rows, to_rows});
      continue;
    }
    const Buffer picked = backend_.Allocate(DType::kF32, {from_rows.rows, own.columns});
    backend_.Copy(from, picked, {.from_rows = from_rows});
    backend_.Copy(picked, to, {.to_rows = to_rows});
  }
}

void BatchStates::Load(const State& state) {
  if (first_.empty()) return;
  Prepare();
  Move(state, first_, /*to_table=*/false);
}

void BatchStates::Save(const State& state) { Move(state, last_, /*to_table=*/true); }

void BatchStates::Export() {
  if (exports_ == 0 || !backend_.ok()) return;
  std::vector<int32_t> rows;
  std::vector<char*> places;
  for (const Ending& ending : endings_) {
    if (ending.exported == nullptr) continue;
    rows.push_back(last_[ending.rank]);
    places.push_back(ending.exported);
  }
  lease_.Export(rows, places);
}

void BatchStates::Commit() {
  if (endings_.empty()) return;
  backend_.Wait();
  if (!backend_.ok()) return;
  for (const Ending& ending : endings_) {
    if (ending.slot != StreamRow::kNoSlot) lease_.Commit(ending.slot, last_[ending.rank]);
  }
}

}  // namespace rondo
