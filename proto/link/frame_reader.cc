#include "proto/link/frame_reader.h"

#include <algorithm>

namespace rondo::link {
namespace {

// So that a large frame takes turns with other links.
constexpr size_t kMostPieceBytes = 256 << 10;

}  // namespace

bool FrameReader::HasMore() const {
  return written_ - read_ >= needed() || rings_.in.written != written_;
}

std::string_view FrameReader::Peek(size_t most) const {
  const std::span<char> ring = rings_.in.bytes;
  return std::string_view(ring).substr(read_ & (ring.size() - 1), most);
}

std::optional<Piece> FrameReader::Next() {
  const uint64_t written = rings_.in.written;
  broken_ |= written - read_ > rings_.in.bytes.size() || written - read_ < written_ - read_;
  if (broken_) return std::nullopt;
  written_ = written;
  if (written_ - read_ < needed()) return std::nullopt;
  const bool begins = !header_;
  const FrameHeader header = header_ ? *header_ : header_.emplace(ReadHeader());
  if (begins && header.length > 0 && written_ == read_) return std::nullopt;
  return Piece{header, offset_,
               Peek(std::min({written_ - read_, header.length - offset_, kMostPieceBytes}))};
}

FrameHeader FrameReader::ReadHeader() {
  FrameHeader header;
  auto* const to = reinterpret_cast<char*>(&header);
  for (size_t done = 0; done < sizeof(header);) {
    const size_t copied = Peek(sizeof(header) - done).copy(to + done, sizeof(header));
    Advance(copied);
    done += copied;
  }
  offset_ = 0;
  return header;
}

void FrameReader::Release(const Piece& piece) {
  Advance(piece.bytes.size());
  offset_ += piece.bytes.size();
  if (piece.last()) header_.reset();
}

void FrameReader::Advance(size_t bytes) {
  const uint64_t before = std::exchange(read_, read_ + bytes);
  if ((before ^ read_) < rings_.in.bytes.size() / 4)
    return rings_.in.read.store(read_, std::memory_order_release);
  rings_.in.read = read_;
  rings_.Notify();
}

}  // namespace rondo::link
