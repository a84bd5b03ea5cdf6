// Takes frames out of a ring, piece by piece.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "proto/link/rings.h"

namespace rondo::link {

struct Piece {
  bool first() const { return offset == 0; }
  bool last() const { return offset + bytes.size() == header.length; }

  FrameHeader header;      // A private copy.
  size_t offset = 0;       // Within the frame.
  std::string_view bytes;  // In the ring. They are empty only where the frame is.
};

// It keeps its own count, and reads each header once. One thread calls it.
class FrameReader {
 public:
  explicit FrameReader(const Rings& rings) : rings_(rings) {}

  // Whether Next would give a piece, or find something wrong.
  bool HasMore() const;
  // The piece stays in the ring until Release.
  std::optional<Piece> Next();
  void Release(const Piece& piece);
  // Whether it has met an impossible counter.
  bool broken() const { return broken_; }

 private:
  // The least that Next can use.
  uint64_t needed() const { return header_ ? 1 : sizeof(FrameHeader); }
  std::string_view Peek(size_t most) const;
  FrameHeader ReadHeader();
  void Advance(size_t bytes);

  const Rings& rings_;
  uint64_t read_ = 0, written_ = 0;
  std::optional<FrameHeader> header_;
  size_t offset_ = 0;
  bool broken_ = false;
};

}  // namespace rondo::link
