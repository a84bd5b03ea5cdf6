#include "files/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "base/host_memory.h"
#include "base/text.h"
#include "files/file.h"
#include "files/float8.h"
#include "files/json_depth.h"

namespace rondo {
namespace {

using Json = nlohmann::json;

// In the order of DType.
constexpr std::array<std::string_view, 11> kTypeNames = {"F32", "F16",  "BF16", "F64", "I32", "I64",
                                                         "U8",  "BOOL", "U8",   "I8",  "I16"};

constexpr std::string_view kMetadata = "__metadata__";
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // As the format has it.
constexpr int64_t kMostJsonGrowth = 48;  // From text to memory, as for a list of empty objects.

struct Entry {
  std::string name;
  DType type = DType::kF32;
  Shape shape;
  uint64_t begin = 0;
  uint64_t end = 0;
  std::string float8;  // Its type's name, where it is one.
};

bool IsSizeList(const Json& entry, const char* key) {
  return entry.contains(key) && entry[key].is_array() &&
         std::ranges::all_of(entry[key], [](const Json& n) { return n.is_number_unsigned(); });
}

Result<Entry> ParseEntry(const std::string& name, const Json& json, size_t data_bytes) {
  const std::string label = "tensor " + Quoted(name);
  if (!IsSizeList(json, "shape") || !IsSizeList(json, "data_offsets") ||
      json["data_offsets"].size() != 2 || !json.contains("dtype") || !json["dtype"].is_string()) {
    return Invalid("{} needs a dtype, a shape and two data_offsets in the header", label);
  }
  // From the end, since opaque bytes are written under the name of a real type.
  const auto* type = std::ranges::find_last(kTypeNames, json["dtype"].get<std::string>()).begin();
  Entry entry{
      name,
      type == kTypeNames.end() ? DType::kOpaque : static_cast<DType>(type - kTypeNames.begin()),
      json["shape"].get<Shape>(), json["data_offsets"][0].get<uint64_t>(),
      json["data_offsets"][1].get<uint64_t>()};
  if (entry.begin > entry.end || entry.end > data_bytes) {
    return Invalid("{} lies at bytes {} to {}, but the data end at {}: is the file cut short?",
                   label, entry.begin, entry.end, data_bytes);
  }
  if (const auto& given = json["dtype"].get_ref<const std::string&>(); IsFloat8(given)) {
    entry.float8 = given;
  } else if (entry.type == DType::kOpaque) {
    entry.shape = {static_cast<int64_t>(entry.end - entry.begin)};
  }
  const size_t bytes = entry.end - entry.begin;
  RONDO_TRY(entry.float8.empty() ? CheckSize(label, entry.type, entry.shape, bytes)
                                 : CheckSize(label, DType::kBF16, entry.shape, 2 * bytes));
  return entry;
}

Result<std::vector<Entry>> ParseHeader(std::string_view text, size_t data_bytes,
                                       Metadata* metadata) {
  const Json header = Json::parse(text, nullptr, false);
  if (!header.is_object()) return Invalid("the header is not valid JSON");
  std::vector<Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name == kMetadata) {
      for (const auto& [key, value] : json.items()) {
        if (metadata != nullptr && value.is_string()) (*metadata)[key] = value;
      }
      continue;
    }
    RONDO_ASSIGN(entries.emplace_back(), ParseEntry(name, json, data_bytes));
  }
  return entries;
}

}  // namespace

Result<NamedTensors> ParseSafetensors(std::string_view file, Metadata* metadata) {
  if (file.size() <= kLengthBytes || file[kLengthBytes] != '{') {
    return Invalid("this is no safetensors file: its {} bytes do not start with a header",
                   file.size());
  }
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.data(), kLengthBytes);
  file.remove_prefix(kLengthBytes);
  if (header_bytes > file.size()) {
    return Invalid("the header has {} bytes, but only {} follow: is the file cut short?",
                   header_bytes, file.size());
  }
  if (header_bytes > kMaxHeaderBytes) {
    return Invalid("the header has {} bytes; the limit is {}", header_bytes, kMaxHeaderBytes);
  }
  const std::string_view header = file.substr(0, header_bytes), data = file.substr(header_bytes);
  RONDO_TRY(CheckJsonDepth("the header", header));
  // A Json's destructor allocates, so no meter may refuse it.
  if (!HostMemory::HasRoom(kMostJsonGrowth * std::ssize(header))) return OutOfHostMemory();
  RONDO_ASSIGN(std::vector<Entry> entries,
               Meter::Suspended([&] { return ParseHeader(header, data.size(), metadata); }));
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::tie(e.begin, e.end); });

  NamedTensors tensors;
  uint64_t covered = 0;
  for (Entry& entry : entries) {
    if (entry.begin != covered) {
      return Invalid("tensor {} starts at byte {}, {} the one before it, which ends at {}",
                     Quoted(entry.name), entry.begin,
                     entry.begin < covered ? "and overlaps" : "past a gap after", covered);
    }
    covered = entry.end;
    const std::string_view bytes = data.substr(entry.begin, entry.end - entry.begin);
    tensors[entry.name] =
        entry.float8.empty()
            ? Tensor{entry.type, std::move(entry.shape), std::string(bytes)}
            : Tensor{DType::kBF16, std::move(entry.shape), WidenFloat8(entry.float8, bytes)};
  }
  if (covered != data.size()) {
    return Invalid("{} bytes at the end belong to no tensor", data.size() - covered);
  }
  return tensors;
}

std::string SerializeSafetensors(const NamedTensors& tensors, const Metadata& metadata) {
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadata] = metadata;
  std::string data;
  for (const int64_t size : {8, 4, 2, 1}) {  // Widest first, so that every tensor is aligned.
    for (const auto& [name, tensor] : tensors) {
      if (SizeOf(tensor.type) != size) continue;
      header[name] = {{"dtype", kTypeNames[std::to_underlying(tensor.type)]},
                      {"shape", tensor.shape},
                      {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
      data += tensor.bytes;
    }
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text + data;
}

Result<NamedTensors> ReadSafetensors(const std::filesystem::path& path, Metadata* metadata) {
  RONDO_ASSIGN(const std::string file, ReadFile(path));
  auto tensors = ParseSafetensors(file, metadata);
  if (!tensors)
    return Fail(tensors.error().code, "{}: {}", Quoted(path.native()), tensors.error().message);
  return tensors;
}

Status WriteSafetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                        const Metadata& metadata) {
  return WriteFile(path, SerializeSafetensors(tensors, metadata));
}

}  // namespace rondo
