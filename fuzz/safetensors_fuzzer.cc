// A safetensors file, with its model's config under the metadata's "config". NumPy's files too,
// and Triton's config.pbtxt.
#include <cstring>
#include <iterator>

#include "files/numpy.h"
#include "files/safetensors.h"
#include "fuzz/harness.h"
#include "server/loader/triton_config.h"

namespace rondo::fuzz {
namespace {

std::string WithAnotherHeader(const std::string& file) {
  uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof(length));
  const std::string header = Mutated(file.substr(sizeof(length), length));
  const uint64_t now = header.size();
  return std::string(reinterpret_cast<const char*>(&now), sizeof(now)) + header +
         file.substr(sizeof(length) + length);
}

std::string Ascii(std::string text) {
  std::erase_if(text, [](char c) { return c < 0; });
  return text;
}

std::string Change(const std::string& file, Random& random) {
  Metadata metadata;
  NamedTensors tensors = ParseSafetensors(file, &metadata).value_or(NamedTensors());
  if (tensors.empty()) return {};
  const auto chosen = std::next(tensors.begin(), static_cast<ptrdiff_t>(random() % tensors.size()));
  auto& [name, tensor] = *chosen;
  switch (random() % 6) {
    case 0:
      return WithAnotherHeader(file);
    case 1:
      metadata["config"] = Ascii(Mutated(metadata["config"]));
      break;
    case 2:
      tensors[Ascii(Mutated(name))] = tensor;
      break;
    case 3:
      tensors.erase(chosen);
      break;
    default: {
      Shape shape(random() % 4 == 0 ? random() % 4 : std::min<size_t>(tensor.shape.size(), 3));
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        const bool kept = axis < tensor.shape.size() && random() % 2 == 0;
        shape[axis] = (kept ? tensor.shape[axis] : static_cast<int64_t>(random() % 13)) % 32;
      }
      tensor = Tensor::Zeros(static_cast<DType>(random() % 6), shape);
    }
  }
  return SerializeSafetensors(tensors, metadata);
}

void Try(std::string_view file) {
  if (IsNpy(file)) std::ignore = ParseNpy(file);
  if (IsNpz(file)) std::ignore = ParseNpz(file);
  if (const auto config = ParseTritonConfig(file); !config) ExpectClear(config.error());
  Metadata metadata;
  const Result<NamedTensors> tensors = ParseSafetensors(file, &metadata);
  if (!tensors) return ExpectClear(tensors.error());
  Expect(ParseSafetensors(SerializeSafetensors(*tensors)).has_value(), "what is written is read");
  LoadAndRun(".safetensors", file, metadata.contains("config") ? metadata["config"] : "{}");
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  return Replace({data, room}, size, seed, Change);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  Try({data, size});
  return 0;
}

}  // namespace rondo::fuzz
