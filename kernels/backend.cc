#include "kernels/backend.h"

#include <algorithm>
#include <cstring>

namespace rondo {

Status Backend::Finish() {
  Wait();
  return std::exchange(status_, {});
}

bool Backend::Record(Status status) {
  if (ok()) status_ = std::move(status);
  return ok();
}

Buffer Backend::Allocate(DType type, Extent extent) {
  Buffer buffer{{nullptr, type, extent.rows, extent.columns}};
  if (!ok()) return buffer;
  if (Result<Pool::Block> block = pool_.Take(buffer.bytes())) {
    buffer.block = *std::move(block);
    buffer.data = buffer.block.get();
  } else {
    Record(std::unexpected(block.error()));
  }
  return buffer;
}

Buffer Backend::AllocateBytes(size_t bytes) {
  const auto words = static_cast<int64_t>((bytes + sizeof(float) - 1) / sizeof(float));
  return Allocate(DType::kF32, {1, std::max<int64_t>(words, 1)});
}

Buffer Backend::Zeros(Extent extent) {
  Buffer buffer = Allocate(DType::kF32, extent);
  Zero(buffer);
  return buffer;
}

Staged Backend::Stage(DType type, Extent extent) {
  Staged staged{{nullptr, type, extent.rows, extent.columns}};
  staged.own.resize(staged.bytes());
  staged.data = staged.own.data();
  return staged;
}

Staged Backend::Stage(std::span<const int32_t> indices) {
  Staged staged = Stage(DType::kI32, {std::ssize(indices), 1});
  std::ranges::copy(indices, staged.row<int32_t>());
  return staged;
}

void Backend::CopyOnHost(std::span<const HostCopy> copies) {
  for (const HostCopy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
}

Buffer Backend::Upload(const void* from, DType type, Extent extent) {
  Buffer buffer = Allocate(type, extent);
  Upload(from, buffer);
  return buffer;
}

Buffer Backend::Upload(std::span<const float> values, Extent extent) {
  return Upload(values.data(), DType::kF32, extent);
}

Buffer Backend::Upload(std::span<const int32_t> indices) {
  return Upload(indices.data(), DType::kI32, {std::ssize(indices), 1});
}

std::vector<float> Backend::DownloadFloats(const Matrix& from) {
  std::vector<float> values(from.size());
  Buffer holder;
  Download(Dense(from, DType::kF32, holder), values.data());
  return values;
}

Buffer Backend::CopyOf(const Matrix& from, DType type) {
  Buffer buffer = Allocate(type, {from.rows, from.columns});
  Copy(from, buffer);
  return buffer;
}

Matrix Backend::Dense(const Matrix& from, DType type, Buffer& holder) {
  if (from.type == type && from.stride == from.columns) return from;
  holder = CopyOf(from, type);
  return holder;
}

void Backend::AddRows(const Matrix& from, std::span<const int32_t> to_rows, const Matrix& to) {
  if (!ok()) return;
  // The rows are sorted by where they go, by counting.
  std::vector<int32_t> places(to.rows), starts = {0}, targets;
  for (const int32_t row : to_rows) {
    if (row >= 0) ++places[row];
  }
  for (int32_t row = 0; row < to.rows; ++row) {
    const int32_t count = std::exchange(places[row], starts.back());
    if (count == 0) continue;
    targets.push_back(row);
    starts.push_back(places[row] + count);
  }
  if (targets.empty()) return;
  std::vector<int32_t> members(starts.back());
  for (int32_t row = 0; row < std::ssize(to_rows); ++row) {
    if (to_rows[row] >= 0) members[places[to_rows[row]]++] = row;
  }
  SumGroups(from, {Upload(members), Upload(starts), Upload(targets)}, to);
}

}  // namespace rondo
