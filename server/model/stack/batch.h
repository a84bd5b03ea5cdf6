// Moves tensors between some calls' own layouts and the packed layout of their batch.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "kernels/packing.h"
#include "kernels/resumable.h"
#include "server/model/call.h"

namespace rondo {

// A stack's h and c for a batch, or the gradients at them.
struct StateBuffers {
  State state() const { return {h, c}; }

  Buffer h, c;
};

// Large tensors move piece by piece, with a pause after each. The back end, the calls, the
// replies and the packing outlive it.
class Batch {
 public:
  static constexpr int64_t kPieceBytes = 1 << 20;

  // What a tensor has a row for.
  enum class Rows : uint8_t {
    kTokens,
    kLastSteps,  // Each sequence that is not empty, by rank.
    kStates,     // Each sequence, by rank, in each layer and direction.
  };

  Batch(Backend& backend, std::span<const Call* const> calls, std::span<Reply> replies,
        const Packing& packing, int64_t states);

  static Packing PackingOf(std::span<const Call* const> calls);

  const Packing& packing() const { return packing_; }

  // Gives each reply its tensors, as zeros but for a y that has no padding.
  Resumable MakeReplies() const;

  bool has_token_ids() const { return calls_[0]->token_ids; }
  std::vector<int32_t> TokenIds() const;
  // The targets of a cross-entropy, for each row of y.
  std::vector<int32_t> Classes(Rows rows) const;
  // For each last step, the token that it is taken from.
  std::vector<int32_t> LastTokens() const;

  // x arrives in the calls' type where they share one. The others are f32, and zero where absent.
  Resumable GatherX(int64_t width, Buffer& to) const;
  Resumable Gather(std::string_view port, Rows rows, int64_t width, Buffer& to) const;

  // To each reply that holds a tensor of that name.
  Resumable Scatter(Matrix from, Rows rows, std::string name) const;
  // The whole of a matrix, to a reply's tensor with as many values.
  Resumable Take(Matrix from, Tensor& to) const;
  bool Wants(const std::string& name) const;

  // For a fused step, which reads and writes staged memory: x, and room for y.
  Staged StageX(int64_t width) const;
  Staged StageY(int64_t width) const;
  void TakeY(const Matrix& staged, Rows rows) const;

 private:
  // Consecutive packed rows. Of tokens, they are those of some whole steps.
  struct Piece {
    Rows rows = Rows::kTokens;
    int64_t first = 0, count = 0;
    int64_t first_step = 0, steps = 0;
  };

  using Sources = std::vector<const TensorView*>;  // Each call's tensor, or null.

  int64_t Count(Rows rows) const;
  Piece Whole(Rows rows) const;
  std::vector<Piece> Cut(Rows rows, int64_t row_bytes) const;
  // Calls visit(call's index, row in the call's tensor, row in the piece, count), for rows that
  // follow each other on both sides.
  void ForEachPart(const Piece& piece, const auto& visit) const;
  // The same, with neighbouring parts joined.
  void ForEachRun(const Piece& piece, const auto& visit) const;
  std::vector<int32_t> Indices(std::string_view port, const Piece& piece) const;
  Sources SourcesOf(std::string_view port) const;
  Staged Pack(const Sources& tensors, const Piece& piece, DType type, int64_t width) const;
  Staged BeginDownload(const Matrix& from) const;
  // Where a call's reply has that tensor. Null where it has none.
  char* PlaceOf(int64_t call, const std::string& name) const;
  void Unpack(const Matrix& staged, const Piece& piece, const std::string& name) const;
  Resumable Fill(Sources tensors, Rows rows, Matrix to) const;

  Backend& backend_;
  std::span<const Call* const> calls_;
  std::span<Reply> replies_;
  int64_t states_;
  const Packing& packing_;
  DType transfer_type_;  // Of tokens between the host and the device, which converts faster.
};

}  // namespace rondo
