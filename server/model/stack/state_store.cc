#include "server/model/stack/state_store.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <string>
#include <utility>

namespace rondo {
namespace {

// Of exported states. It keeps them within what a back end's operations can write in place.
constexpr int64_t kMaxStagedValues = 1 << 18;

// With each `count` rows side by side.
Matrix Joined(const Matrix& from, int64_t count) {
  return {from.data, from.type, from.rows / count, count * from.columns};
}

// Those rows of `from`, in that order.
Buffer Pick(Backend& backend, const Matrix& from, const Matrix& rows) {
  Buffer picked = backend.Allocate(DType::kF32, {rows.rows, from.columns});
  backend.Copy(from, picked, {.from_rows = rows});
  return picked;
}

}  // namespace

void GrowSlots(Backend& backend, int64_t rows, int64_t width, Buffer& slots) {
  if (rows <= slots.rows) return;
  Buffer larger = backend.Allocate(DType::kF32, {rows + rows / 4, width});
  if (!backend.ok()) return;
  backend.Copy(slots, larger.Rows(0, slots.rows));
  // Or the pool would keep a block of every size that the slots have had.
  backend.pool().Discard(std::exchange(slots, std::move(larger)).block);
}

StateStore::Visit::Visit(StateStore& store, std::span<const Call* const> calls,
                         const Packing& packing)
    : store_(store),
      backend_(store.backend_),
      calls_(calls),
      rows_(store.spec_.count() * packing.batch()) {
  const int64_t batch = packing.batch();
  std::vector<int32_t> from(batch, StreamRow::kNoSlot), to = from;  // By rank.
  int64_t first = 0;
  for (const Call* call : calls) {
    for (const auto& [index, row] : std::views::enumerate(call->stream_rows)) {
      const int64_t rank = packing.rank(first + index);
      from[rank] = row.from;
      to[rank] = row.to;
      slots_ = std::max<int64_t>(slots_, row.to + 1);
      for (int64_t at = rank; at < rows_; at += batch) {
        if (!row.given.empty()) given_.push_back(static_cast<int32_t>(at));
        if (row.exported) exported_.push_back(static_cast<int32_t>(at));
      }
    }
    first += call->batch();
  }
  loaded_ = PairsOf(from, store.spec_.layers);
  saved_ = PairsOf(to, store.spec_.layers);
}

StateStore::Visit::Pairs StateStore::Visit::PairsOf(std::span<const int32_t> slots,
                                                    int64_t layers) {
  const int64_t batch = std::ssize(slots);
  const int64_t count = layers * (batch - std::ranges::count(slots, StreamRow::kNoSlot));
  Pairs pairs{std::vector<int32_t>(count), std::vector<int32_t>(count)};
  for (int64_t layer = 0, at = 0; at < count; ++layer) {
    for (int64_t rank = 0; rank < batch; ++rank) {
      if (slots[rank] == StreamRow::kNoSlot) continue;
      pairs.rows[at] = static_cast<int32_t>(layer * batch + rank);
      pairs.stored[at++] = static_cast<int32_t>(slots[rank] * layers + layer);
    }
  }
  return pairs;
}

void StateStore::Visit::Grow() {
  const StackSpec& spec = store_.spec_;
  GrowSlots(backend_, slots_ * spec.layers, spec.h_size(), store_.h_);
  GrowSlots(backend_, slots_ * spec.layers, spec.c_size(), store_.c_);
}

bool StateStore::Visit::stays() const {
  return loads_all() && saves_all() && exports().size() <= kMaxStagedValues;
}

StateStore::Visit::Rows StateStore::Visit::InStore(std::span<Reply> replies) {
  Grow();
  MakeExports(replies);
  const int64_t layers = store_.spec_.layers;
  std::vector<int32_t> slots;
  for (const int32_t row : exported_ | std::views::stride(layers)) {
    slots.push_back(static_cast<int32_t>(saved_.stored[row] / layers));
  }
  exported_slots_ = backend_.Stage(slots);
  exported_states_ = backend_.Stage(DType::kF32, exports());
  return {{store_.h_, store_.c_}, backend_.Stage(loaded_.stored), backend_.Stage(saved_.stored)};
}

void StateStore::Visit::ExportFromStore() {
  if (exported_.empty()) return;
  int64_t first = 0;
  for (const Buffer* from : {&store_.h_, &store_.c_}) {
    const Matrix by_slot = Joined(*from, store_.spec_.layers);
    backend_.Copy(by_slot, exported_states_.Columns(first, by_slot.columns),
                  {.from_rows = exported_slots_});
    first += by_slot.columns;
  }
}

void StateStore::Visit::TakeExports(std::span<Reply> replies) const {
  if (!exported_.empty()) FillExports(exported_states_.data, replies);
}

void StateStore::Visit::Load(const State& state) {
  Grow();
  LoadGiven(state);
  if (loaded_.rows.empty()) return;
  loaded_stored_ = backend_.Upload(loaded_.stored);
  const Buffer rows = loads_all() ? Buffer() : backend_.Upload(loaded_.rows);
  for (const auto& [from, to] : {std::pair(&store_.h_, state.h), std::pair(&store_.c_, state.c)}) {
    if (loads_all()) {
      backend_.Copy(*from, to, {.from_rows = loaded_stored_});
    } else {
      backend_.Copy(Pick(backend_, *from, loaded_stored_), to, {.to_rows = rows});
    }
  }
}

void StateStore::Visit::LoadGiven(const State& state) {
  if (given_.empty()) return;
  const Buffer rows = backend_.Upload(given_);
  int64_t first = 0;
  for (const Matrix& to : {state.h, state.c}) {
    const int64_t count = store_.spec_.layers * to.columns;
    std::vector<float> values;
    for (const Call* call : calls_) {
      for (const StreamRow& row : call->stream_rows) {
        if (row.given.empty()) continue;
        values.resize(values.size() + count);
        std::memcpy(values.data() + values.size() - count, row.given.data() + first * sizeof(float),
                    count * sizeof(float));
      }
    }
    backend_.Copy(backend_.Upload(values, {rows.rows, to.columns}), to, {.to_rows = rows});
    first += count;
  }
}

Extent StateStore::Visit::exports() const {
  const StackSpec& spec = store_.spec_;
  return {std::ssize(exported_) / spec.layers, spec.layers * (spec.h_size() + spec.c_size())};
}

void StateStore::Visit::MakeExports(std::span<Reply> replies) const {
  if (exported_.empty()) return;
  for (const auto [call, reply] : std::views::zip(calls_, replies)) {
    const int64_t count = std::ranges::count(call->stream_rows, true, &StreamRow::exported);
    reply.states.resize(count * exports().columns * sizeof(float));
  }
}

void StateStore::Visit::FillExports(const void* from, std::span<Reply> replies) const {
  if (!backend_.ok()) return;
  const auto* next = static_cast<const char*>(from);
  for (Reply& reply : replies) {
    std::string& bytes = reply.states;
    std::copy_n(next, bytes.size(), bytes.begin());
    next += bytes.size();
  }
}

void StateStore::Visit::Export(const State& state, std::span<Reply> replies) {
  if (exported_.empty()) return;
  const Buffer rows = backend_.Upload(exported_);
  const Buffer states = backend_.Allocate(DType::kF32, exports());
  int64_t first = 0;
  for (const Matrix& from : {state.h, state.c}) {
    const Buffer picked = Pick(backend_, from, rows);
    const Matrix by_sequence = Joined(picked, store_.spec_.layers);
    backend_.Copy(by_sequence, states.Columns(first, by_sequence.columns));
    first += by_sequence.columns;
  }
  MakeExports(replies);
  FillExports(backend_.DownloadFloats(states).data(), replies);
}

void StateStore::Visit::Save(const State& state, std::span<Reply> replies) {
  Export(state, replies);
  if (saved_.rows.empty()) return;
  const Buffer stored =
      saved_.stored == loaded_.stored ? std::move(loaded_stored_) : backend_.Upload(saved_.stored);
  State saved = state;
  Buffer h, c;
  if (!saves_all()) {
    const Buffer rows = backend_.Upload(saved_.rows);
    saved = {h = Pick(backend_, state.h, rows), c = Pick(backend_, state.c, rows)};
  }
  backend_.Copy(saved.h, store_.h_, {.to_rows = stored});
  backend_.Copy(saved.c, store_.c_, {.to_rows = stored});
}

}  // namespace rondo
