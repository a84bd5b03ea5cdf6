#include "graph/ports.h"

#include <cstring>

namespace rondo::graph {
namespace {

constexpr DType TypeFor(Type held) { return held == Type::kFloat ? DType::kF32 : DType::kI64; }

int64_t LoadInteger(const char* from, DType type) {
  if (IsFloat(type)) {
    Scalar value{};
    Convert(from, type, &value, DType::kF64, 1);
    return Apply(Op::kToInteger, Type::kFloat, value).value_or(Scalar{}).integer;
  }
  if (type == DType::kBool) return *from != 0 ? 1 : 0;
  uint64_t bits = 0;
  std::memcpy(&bits, from, SizeOf(type));
  const int64_t unused = type == DType::kU8 ? 0 : 64 - 8 * SizeOf(type);
  return static_cast<int64_t>(bits << unused) >> unused;
}

void StoreInteger(int64_t value, char* to, DType type) {
  if (IsFloat(type)) {
    const auto real = static_cast<double>(value);
    return Convert(&real, DType::kF64, to, type, 1);
  }
  if (type == DType::kBool) value = value != 0 ? 1 : 0;
  std::memcpy(to, &value, SizeOf(type));
}

void ConvertNumbers(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (from_type == to_type || (IsFloat(from_type) && IsFloat(to_type))) {
    return Convert(from, from_type, to, to_type, count);
  }
  for (int64_t index = 0; index < count; ++index) {
    StoreInteger(LoadInteger(static_cast<const char*>(from) + index * SizeOf(from_type), from_type),
                 static_cast<char*>(to) + index * SizeOf(to_type), to_type);
  }
}

}  // namespace

void ReadPort(const void* from, DType type, void* to, Type held, int64_t count) {
  ConvertNumbers(from, type, to, TypeFor(held), count);
}

void WritePort(const void* from, Type held, void* to, DType type, int64_t count) {
  ConvertNumbers(from, TypeFor(held), to, type, count);
}

}  // namespace rondo::graph
