#include "server/model/stack/batch.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "kernels/turn.h"

namespace rondo {
namespace {

DType SharedType(std::span<const Call* const> calls) {
  std::optional<DType> shared;
  for (const Call* call : calls) {
    if (call->outputs.empty()) continue;  // A stream's message without chunks.
    if (shared.value_or(call->reply_type) != call->reply_type) return DType::kF32;
    shared = call->reply_type;
  }
  return shared == DType::kF64 ? DType::kF32 : shared.value_or(DType::kF32);
}

// Whether its tensors are padded ones that have steps, and no padding.
bool IsFull(const Call& call) {
  return call.stream_rows.empty() && call.tokens > 0 && call.tokens == call.steps * call.batch();
}

// On their way from the device together, while the first is unpacked.
constexpr int64_t kBytesAtOnce = 4 * Batch::kPieceBytes;

// A device does not run far behind copies, so they need not pause within a turn.
bool ShouldPause() { return !Turn::IsLimited() || Turn::IsOver(); }

// Converts at once, and leaves plain copies to the back end.
void Transfer(const void* from, DType from_type, void* to, DType to_type, int64_t count,
              std::vector<HostCopy>& copies) {
  if (from_type != to_type) return Convert(from, from_type, to, to_type, count);
  copies.push_back({from, to, count * SizeOf(to_type)});
}

}  // namespace

Batch::Batch(Backend& backend, std::span<const Call* const> calls, std::span<Reply> replies,
             const Packing& packing, int64_t states)
    : backend_(backend),
      calls_(calls),
      replies_(replies),
      states_(states),
      packing_(packing),
      transfer_type_(SharedType(calls)) {}

Packing Batch::PackingOf(std::span<const Call* const> calls) {
  std::vector<int64_t> lengths;
  for (const Call* call : calls)
    lengths.insert(lengths.end(), call->lengths.begin(), call->lengths.end());
  return Packing(lengths);
}

Resumable Batch::MakeReplies() const {
  for (size_t index = 0; index < calls_.size(); ++index) {
    const Call& call = *calls_[index];
    const bool fills_y = call.pass == Pass::kForward && IsFull(call);
    for (const auto& [name, shape] : call.outputs) {
      Tensor& tensor = replies_[index].tensors[name] = {call.reply_type, shape};
      const int64_t bytes = Elements(shape) * SizeOf(tensor.type);
      if (name != "y" || call.y_room.empty())
        tensor.bytes.resize_and_overwrite(bytes, [&](char*, size_t) { return bytes; });
      if (name == "y" && fills_y) continue;
      char* place = PlaceOf(static_cast<int64_t>(index), name);
      for (int64_t first = 0; first < bytes; first += kPieceBytes) {
        if (first > 0) co_yield {};
        std::memset(place + first, 0, std::min(kPieceBytes, bytes - first));
      }
    }
  }
}

char* Batch::PlaceOf(int64_t call, const std::string& name) const {
  const auto found = replies_[call].tensors.find(name);
  if (found == replies_[call].tensors.end()) return nullptr;
  const std::span<char> room = calls_[call]->y_room;
  return name == "y" && !room.empty() ? room.data() : found->second.bytes.data();
}

int64_t Batch::Count(Rows rows) const {
  if (rows == Rows::kTokens) return packing_.tokens();
  return rows == Rows::kStates ? states_ * packing_.batch() : packing_.nonempty();
}

Batch::Piece Batch::Whole(Rows rows) const {
  return {rows, 0, Count(rows), 0, rows == Rows::kTokens ? packing_.steps() : 0};
}

std::vector<Batch::Piece> Batch::Cut(Rows rows, int64_t row_bytes) const {
  if (rows != Rows::kTokens) return {Whole(rows)};
  std::vector<Piece> pieces;
  int64_t step = 0;
  for (const Window& window : packing_.Windows(packing_.steps(), kPieceBytes / row_bytes)) {
    pieces.push_back({rows, window.first_token(), window.tokens(), step, window.steps()});
    step += window.steps();
  }
  return pieces;
}

void Batch::ForEachPart(const Piece& piece, const auto& visit) const {
  int64_t sequence = 0;
  for (const auto [index, call] : std::views::enumerate(calls_)) {
    if (piece.rows == Rows::kTokens && IsFull(*call) && !call->batch_first) {
      // Rows of one length keep their order, so each step lies together on both sides.
      const int64_t end = std::min(call->steps, piece.first_step + piece.steps);
      for (int64_t step = piece.first_step; step < end; ++step) {
        visit(index, call->Position(0, step), packing_.token(sequence, step) - piece.first,
              call->batch());
      }
      sequence += call->batch();
      continue;
    }
    for (int64_t row = 0; row < call->batch(); ++row, ++sequence) {
      const int64_t rank = packing_.rank(sequence);
      const int64_t length = call->lengths[row];
      if (piece.rows == Rows::kLastSteps && length > piece.first_step)
        visit(index, call->LastStepRow(row), rank, 1);
      for (int64_t state = 0; piece.rows == Rows::kStates && state < states_; ++state) {
        visit(index, state * call->batch() + row, state * packing_.batch() + rank, 1);
      }
      const int64_t end = std::min(length, piece.first_step + piece.steps);
      for (int64_t step = piece.first_step; step < end; ++step) {
        visit(index, call->Position(row, step), packing_.token(sequence, step) - piece.first, 1);
      }
    }
  }
}

void Batch::ForEachRun(const Piece& piece, const auto& visit) const {
  int64_t its_call = 0, first_own = 0, first_row = 0, count = 0;
  ForEachPart(piece, [&](int64_t call, int64_t own, int64_t row, int64_t more) {
    if (call != its_call || own != first_own + count || row != first_row + count) {
      if (count > 0) visit(its_call, first_own, first_row, count);
      std::tie(its_call, first_own, first_row, count) = std::tuple(call, own, row, 0);
    }
    count += more;
  });
  if (count > 0) visit(its_call, first_own, first_row, count);
}

std::vector<int32_t> Batch::Indices(std::string_view port, const Piece& piece) const {
  const Sources tensors = SourcesOf(port);
  std::vector<int32_t> indices(piece.count);
  ForEachPart(piece, [&](int64_t call, int64_t own, int64_t packed, int64_t count) {
    for (int64_t at = 0; at < count; ++at)
      indices[packed + at] = static_cast<int32_t>(tensors[call]->IntegerAt(own + at));
  });
  return indices;
}

std::vector<int32_t> Batch::TokenIds() const { return Indices("x", Whole(Rows::kTokens)); }

std::vector<int32_t> Batch::Classes(Rows rows) const { return Indices("targets", Whole(rows)); }

std::vector<int32_t> Batch::LastTokens() const {
  std::vector<int32_t> tokens(packing_.nonempty());
  for (int64_t sequence = 0; sequence < packing_.batch(); ++sequence) {
    const int64_t length = packing_.length(sequence);
    if (length == 0) continue;
    tokens[packing_.rank(sequence)] = static_cast<int32_t>(packing_.token(sequence, length - 1));
  }
  return tokens;
}

Batch::Sources Batch::SourcesOf(std::string_view port) const {
  Sources tensors(calls_.size());
  std::ranges::transform(calls_, tensors.begin(), [&](const Call* at) { return at->input(port); });
  return tensors;
}

Staged Batch::Pack(const Sources& tensors, const Piece& piece, DType type, int64_t width) const {
  Staged packed = backend_.Stage(type, {piece.count, width});
  std::vector<HostCopy> copies;
  ForEachRun(piece, [&](int64_t call, int64_t own, int64_t row, int64_t count) {
    void* to = packed.Rows(row, 1).data;
    if (const TensorView* from = tensors[call]) {
      Transfer(&from->bytes[own * width * SizeOf(from->type)], from->type, to, type, count * width,
               copies);
    } else {
      std::memset(to, 0, count * width * SizeOf(type));
    }
  });
  backend_.CopyOnHost(copies);
  return packed;
}

Staged Batch::BeginDownload(const Matrix& from) const {
  Buffer converted;
  Staged staged = backend_.Stage(transfer_type_, {from.rows, from.columns});
  backend_.BeginDownload(backend_.Dense(from, staged.type, converted), staged.data);
  return staged;
}

void Batch::Unpack(const Matrix& staged, const Piece& piece, const std::string& name) const {
  if (!backend_.ok()) return;
  std::vector<HostCopy> copies;
  int64_t last_call = -1;
  char* place = nullptr;
  ForEachRun(piece, [&](int64_t call, int64_t own, int64_t row, int64_t count) {
    if (std::exchange(last_call, call) != call) place = PlaceOf(call, name);
    if (place == nullptr) return;
    const DType type = calls_[call]->reply_type;
    Transfer(staged.Rows(row, 1).data, staged.type, place + own * staged.columns * SizeOf(type),
             type, count * staged.columns, copies);
  });
  backend_.CopyOnHost(copies);
}

Resumable Batch::Fill(Sources tensors, Rows rows, Matrix to) const {
  if (to.empty() || std::ranges::none_of(tensors, std::identity())) co_return backend_.Zero(to);
  const DType type = rows == Rows::kStates ? DType::kF32 : transfer_type_;
  const int64_t width = to.columns;
  for (const Piece& piece : Cut(rows, width * SizeOf(type))) {
    if (piece.first > 0 && ShouldPause()) co_yield {};
    if (!backend_.ok()) co_return;
    const Staged packed = Pack(tensors, piece, type, width);
    const Matrix part = to.Rows(piece.first, piece.count);
    if (to.type == type) {
      backend_.Upload(packed.data, part);
    } else {
      backend_.Copy(backend_.Upload(packed.data, type, {piece.count, width}), part);
    }
  }
}

Resumable Batch::GatherX(int64_t width, Buffer& to) const {
  to = backend_.Allocate(transfer_type_, {Count(Rows::kTokens), width});
  return Fill(SourcesOf("x"), Rows::kTokens, to);
}

Resumable Batch::Gather(std::string_view port, Rows rows, int64_t width, Buffer& to) const {
  to = backend_.Allocate(DType::kF32, {Count(rows), width});
  return Fill(SourcesOf(port), rows, to);
}

Resumable Batch::Scatter(Matrix from, Rows rows, std::string name) const {
  if (!Wants(name)) co_return;
  const int64_t row_bytes = from.columns * SizeOf(transfer_type_);
  const std::vector<Piece> pieces = Cut(rows, row_bytes);
  for (size_t next = 0; next < pieces.size();) {
    if (next > 0 && ShouldPause()) co_yield {};
    std::vector<std::pair<Staged, int64_t>> coming;  // With their marks.
    int64_t bytes = 0;
    for (const Piece& piece : std::span(pieces).subspan(next)) {
      if (!coming.empty() && bytes + piece.count * row_bytes > kBytesAtOnce) break;
      bytes += piece.count * row_bytes;
      Staged staged = BeginDownload(from.Rows(piece.first, piece.count));
      coming.emplace_back(std::move(staged), backend_.Mark());
    }
    for (const auto& [staged, mark] : coming) {
      while (!backend_.Reached(mark)) {
      }
      Unpack(staged, pieces[next++], name);
    }
  }
}

Resumable Batch::Take(Matrix from, Tensor& to) const {
  if (from.empty()) co_return;
  const int64_t rows = std::max<int64_t>(kPieceBytes / (from.columns * SizeOf(transfer_type_)), 1);
  for (int64_t first = 0; first < from.rows; first += rows) {
    co_yield {};
    const Staged piece = BeginDownload(from.Rows(first, std::min(rows, from.rows - first)));
    backend_.Wait();
    if (!backend_.ok()) co_return;
    Convert(piece.data, piece.type, &to.bytes[first * from.columns * SizeOf(to.type)], to.type,
            piece.size());
  }
}

bool Batch::Wants(const std::string& name) const {
  return std::ranges::any_of(replies_, [&](auto& reply) { return reply.tensors.contains(name); });
}

Staged Batch::StageX(int64_t width) const {
  return Pack(SourcesOf("x"), Whole(Rows::kTokens), transfer_type_, width);
}

Staged Batch::StageY(int64_t width) const {
  return backend_.Stage(transfer_type_, {packing_.batch(), width});
}

void Batch::TakeY(const Matrix& staged, Rows rows) const {
  backend_.Wait();
  Unpack(staged, Whole(rows), "y");
}

}  // namespace rondo
