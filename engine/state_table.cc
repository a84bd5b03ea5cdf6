#include "engine/state_table.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/arena.h"

namespace rondo::engine {

StateTable::StateTable(Backend& backend, std::span<const graph::Port> states)
    : backend_(backend), holders_{1} {
  for (const graph::Port& state : states) {
    const int64_t bytes = Elements(state.shape) * SizeOf(graph::TypeOf(state.type));
    spans_.push_back({width_, bytes / 4});
    width_ += Padded(bytes / 4);
    bytes_ += bytes;
  }
}

Matrix StateTable::tensor(size_t index) const {
  return rows_.Columns(spans_[index].first, spans_[index].words);
}

void StateTable::Release(int32_t row) {
  if (--holders_[row] == 0) spare_.push_back(row);
}

StateTable::Lease::~Lease() {
  for (auto row = held_.rbegin(); row != held_.rend(); ++row) table_.Release(*row);
  table_.ForgetMissingRows();
}

void StateTable::ForgetMissingRows() {
  const size_t count = holders_.size();
  while (std::ssize(holders_) > rows_.rows && holders_.back() == 0) holders_.pop_back();
  if (holders_.size() == count) return;
  std::erase_if(spare_, [&](int32_t row) { return row >= std::ssize(holders_); });
}

int32_t StateTable::Lease::Hold(int32_t row) {
  held_.push_back(row);
  ++table_.holders_[row];
  return row;
}

int32_t StateTable::Lease::Spare() {
  if (table_.spare_.empty()) {
    table_.holders_.push_back(0);
    table_.spare_.reserve(table_.holders_.capacity());  // So that a release allocates nothing.
    table_.spare_.push_back(static_cast<int32_t>(table_.holders_.size() - 1));
  }
  const int32_t row = Hold(table_.spare_.back());
  table_.spare_.pop_back();
  return row;
}

int32_t StateTable::Lease::First(const Access& access) {
  const size_t slots = std::max(access.from, access.to) + 1;
  if (slots > table_.slots_.size()) {
    const size_t added = slots - table_.slots_.size();
    table_.slots_.resize(slots);
    table_.holders_[0] += static_cast<int32_t>(added);
  }
  if (access.from != kNoSlot) return Hold(table_.slots_[access.from]);
  if (access.given.empty()) return Hold(0);
  return given_.emplace_back(Spare(), access.given).first;
}

void StateTable::Lease::Prepare() {
  Backend& backend = table_.backend_;
  const int64_t rows = std::ssize(table_.holders_), width = table_.width_;
  if (width == 0) return;
  if (rows > table_.rows_.rows) {
    Buffer larger = backend.Allocate(DType::kF32, {rows + rows / 4, width});
    if (!backend.ok()) return;
    backend.Zero(larger.Rows(0, 1));
    backend.Copy(table_.rows_, larger.Rows(0, table_.rows_.rows));
    // Or the pool would keep a block of every size that the table has had.
    backend.pool().Discard(std::exchange(table_.rows_, std::move(larger)).block);
  }
  if (given_.empty()) return;
  std::vector<float> values(given_.size() * width);
  std::vector<int32_t> places;
  for (auto [row, bytes] : given_) {
    for (const Span& span : table_.spans_) {
      std::memcpy(values.data() + places.size() * width + span.first, bytes.data(), span.words * 4);
      bytes.remove_prefix(span.words * 4);
    }
    places.push_back(row);
  }
  backend.Copy(backend.Upload(values, {std::ssize(places), width}), table_.rows_,
               {.to_rows = backend.Upload(places)});
  given_.clear();
}

void StateTable::Lease::Export(std::span<const int32_t> rows, std::span<char* const> places) const {
  Backend& backend = table_.backend_;
  if (rows.empty() || table_.width_ == 0) return;
  // A few go straight to staged memory, and take none of the back end's.
  constexpr int64_t kMaxStagedWords = 1 << 18;
  const Staged staged = backend.Stage(DType::kF32, {std::ssize(rows), table_.width_});
  if (staged.size() <= kMaxStagedWords) {
    const Staged indices = backend.Stage(rows);
    backend.Copy(table_.rows_, staged, {.from_rows = indices});
    backend.Wait();
  } else {
    const Buffer picked = backend.Allocate(DType::kF32, {staged.rows, staged.columns});
    backend.Copy(table_.rows_, picked, {.from_rows = backend.Upload(rows)});
    backend.Download(picked, staged.data);
  }
  for (int64_t row = 0; backend.ok() && row < staged.rows; ++row) {
    char* to = places[row];
    for (const Span& span : table_.spans_) {
      std::memcpy(to, staged.row(row) + span.first, span.words * 4);
      to += span.words * 4;
    }
  }
}

void StateTable::Lease::Commit(int32_t slot, int32_t row) {
  ++table_.holders_[row];
  table_.Release(std::exchange(table_.slots_[slot], row));
}

}  // namespace rondo::engine
