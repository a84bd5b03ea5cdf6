#include "server/rpc/plain_request.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "proto/translate.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

// Protobuf reads no longer one as a size.
constexpr int kMostSizeBytes = 5;

// It takes nine bytes at most, which cannot overflow, or ten as Protobuf writes them.
bool ReadVarint(const char*& at, const char* end, uint64_t& value) {
  value = 0;
  for (int shift = 0; at != end; shift += 7) {
    const auto byte = static_cast<uint8_t>(*at++);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (shift == 63) return byte <= 1;
    if (byte < 0x80) return true;
  }
  return false;
}

constexpr char Number(int field) { return static_cast<char>(field << 3); }
constexpr char Sized(int field) { return static_cast<char>(field << 3 | 2); }

// Gives each tag's bytes, which stay null where it is absent. Any other tag is a failure.
template <char... kTags>
bool Split(std::string_view message, std::array<std::string_view, sizeof...(kTags)>& fields) {
  constexpr std::array kKnown = {kTags...};
  for (const char *at = message.begin(), *end = message.end(); at != end;) {
    const char tag = *at++;
    const size_t index = std::ranges::find(kKnown, tag) - kKnown.begin();
    const char* first = at;
    uint64_t value = 0;
    if (index == fields.size() || fields[index].data() != nullptr || !ReadVarint(at, end, value))
      return false;
    if (tag == Sized(tag >> 3)) {
      if (at - first > kMostSizeBytes || std::cmp_greater(value, end - at)) return false;
      first = std::exchange(at, at + value);
    }
    fields[index] = {first, at};
  }
  return true;
}

// Appends a packed list's numbers at `next`, where there is room for one for each byte.
template <typename T>
bool Unpack(std::string_view list, uint64_t*& next, std::span<const T>& numbers) {
  uint64_t* to = next;
  for (const char *at = list.begin(), *end = list.end(); at != end;) {
    uint64_t value = 0;
    if (!ReadVarint(at, end, value)) return false;
    *to++ = value;
  }
  numbers = {reinterpret_cast<const T*>(next), static_cast<size_t>(to - next)};
  next = to;
  return true;
}

bool ReadTensor(std::string_view message, TensorView& tensor) {
  using Of = v1::Tensor;
  std::array<std::string_view, 3> fields;
  if (!Split<Number(Of::kTypeFieldNumber), Sized(Of::kShapeFieldNumber),
             Sized(Of::kDataFieldNumber)>(message, fields)) {
    return false;
  }
  const auto [type, shape, data] = fields;
  std::array<uint64_t, 4 * kMaxRank> room{};
  uint64_t* next = room.data();
  std::span<const int64_t> sizes;
  if (type.size() != 1 || shape.size() > room.size() || !Unpack(shape, next, sizes)) return false;
  const Result<DType> known = FromProto("x", static_cast<v1::DataType>(type[0]));
  if (!known) return false;
  tensor = {*known, {sizes.begin(), sizes.end()}, data.empty() ? "" : data};
  return CheckSize("x", tensor.type, tensor.shape, data.size()).has_value();
}

struct Storage {
  std::shared_ptr<const void> bytes;
  std::unique_ptr<uint64_t[]> numbers;  // NOLINT(modernize-avoid-c-arrays): it is not cleared.
};

}  // namespace

std::optional<StreamMessage> ReadPlainRequest(std::string_view bytes,
                                              const std::shared_ptr<const void>& owner) {
  using Of = v1::StreamRequest;
  std::array<std::string_view, 6> parts;
  std::array<std::string_view, 1> opened;
  std::array<std::string_view, 4> fed;
  const auto& [model, opens, resets, chunks, exports, closes] = parts;
  const auto& [ids, positions, lengths, x] = fed;
  if (!Split<Sized(Of::kModelFieldNumber), Sized(Of::kOpensFieldNumber),
             Sized(Of::kResetsFieldNumber), Sized(Of::kChunksFieldNumber),
             Sized(Of::kExportsFieldNumber), Sized(Of::kClosesFieldNumber)>(bytes, parts) ||
      !Split<Sized(v1::Opens::kIdsFieldNumber)>(opens, opened) ||
      !Split<Sized(v1::Chunks::kIdsFieldNumber), Sized(v1::Chunks::kPositionsFieldNumber),
             Sized(v1::Chunks::kLengthsFieldNumber), Sized(v1::Chunks::kXFieldNumber)>(chunks,
                                                                                       fed) ||
      std::ranges::any_of(model, [](uint8_t letter) { return letter >= 0x80; })) {
    return std::nullopt;
  }
  const size_t most = opened[0].size() + resets.size() + ids.size() + positions.size() +
                      lengths.size() + exports.size() + closes.size();
  if (!HasRoomToRead(std::ssize(bytes), static_cast<int64_t>(most * sizeof(uint64_t))))
    return std::nullopt;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  auto storage = std::make_shared<Storage>(owner, std::make_unique_for_overwrite<uint64_t[]>(most));
  uint64_t* next = storage->numbers.get();
  StreamMessage read{.owner = std::move(storage), .bytes = std::ssize(bytes), .model = model};
  if (Unpack(opened[0], next, read.opens) && Unpack(resets, next, read.resets) &&
      Unpack(ids, next, read.chunks) && Unpack(positions, next, read.positions) &&
      Unpack(lengths, next, read.lengths) && Unpack(exports, next, read.exports) &&
      Unpack(closes, next, read.closes) &&
      (x.data() == nullptr || ReadTensor(x, read.x.emplace()))) {
    return read;
  }
  return std::nullopt;
}

}  // namespace rondo
